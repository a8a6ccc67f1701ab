import ctypes
import errno
import fcntl
import os
import random
import resource
import socket
import struct
import subprocess
import sys

import pytest
from syscalls import allowed_syscalls

from fumehood.kernel import seccomp
from fumehood.kernel.libc import prctl, syscall
from fumehood.kernel.seccomp import ALLOW, ENOSYS, EPERM, EQUALS, ERRNO, HAS_ANY_BIT, NOTIFY, If, Rule
from fumehood.kernel.syscalls import AUDIT_ARCH, NUMBERS, numbers
from fumehood.launch import filters

NO_NEW_PRIVS = 38
NO_FAMILY = ERRNO | errno.EAFNOSUPPORT
HIGH = 1 << 32
each_machine = pytest.mark.parametrize("machine", AUDIT_ARCH)


def interpret(program, arch, number, *arguments):
    data = struct.pack("IIQ6Q", number, arch, 0, *arguments, *[0] * (6 - len(arguments)))
    at = value = 0
    while True:
        code, if_true, if_false, operand = struct.unpack_from("HBBI", program, at * 8)
        at += 1
        if code == 0x06:
            return operand
        if code == 0x20:
            (value,) = struct.unpack_from("I", data, operand)
        else:
            holds = {0x15: value == operand, 0x35: value >= operand, 0x45: value & operand}[code]
            at += if_true if holds else if_false


def verdicts(machine, root=False):
    program, table = filters.workload_filter(root, machine), numbers(machine)
    return lambda name, *arguments: interpret(program, AUDIT_ARCH[machine], table[name], *arguments)


def by_the_rules(rules, default, name, arguments):
    def holds(condition):
        (word,) = struct.unpack_from("I", struct.pack("16x6Q", *arguments), condition.offset)
        return any(word == v if condition.compare == EQUALS else word & v for v in condition.values)

    return next((r.action for r in rules if name in r.calls and all(map(holds, r.conditions))), default)


@each_machine
def test_the_compiled_filters_say_what_the_rules_say_for_every_number(machine):
    names = {number: name for name, number in numbers(machine).items()}
    choose = random.Random(1).choices
    values = [0, 1, 2, 16, 0o100, 0o4755, 0x1000, 0x5412, 0x10000000, HIGH, HIGH | 1, 2**64 - 1]
    for program, rules, default in [
        (filters.workload_filter(False, machine), filters.workload_rules(False), ENOSYS),
        (filters.workload_filter(True, machine), filters.workload_rules(True), ENOSYS),
        (filters.watch_filter(machine), filters.WATCH_RULES, ALLOW),
    ]:
        assert len(program) // 8 < 300
        for number in [*range(600), 2**31, 2**32 - 1]:
            for arguments in (choose(values, k=6) for _ in range(8)):
                expected = by_the_rules(rules, default, names.get(number), arguments)
                assert interpret(program, AUDIT_ARCH[machine], number, *arguments) == expected


def test_random_rules_compile_to_what_they_say():
    rng, table = random.Random(2), numbers("x86_64")
    calls = ["read", "write", "open", "clone3"]

    def condition():
        values = rng.sample(range(4), rng.randint(1, 3))
        return If(rng.randrange(6), rng.choice([EQUALS, HAS_ANY_BIT]), *values, high=rng.random() < 0.2)

    for _ in range(100):
        rules = [
            Rule(ERRNO | n, rng.choice(calls), *(condition() for _ in range(rng.randrange(3))), why="")
            for n in range(6)
        ]
        program = seccomp.build(rules, ALLOW, "x86_64")
        for name in calls * 5:
            arguments = rng.choices([0, 1, 2, 3, HIGH], k=6)
            expected = by_the_rules(rules, ALLOW, name, arguments)
            assert interpret(program, AUDIT_ARCH["x86_64"], table[name], *arguments) == expected


def test_every_rule_names_real_calls_and_a_reason():
    for rule in filters.workload_rules(True) + filters.WATCH_RULES:
        assert rule.why
        assert set(rule.calls) <= set(numbers("x86_64"))


def test_a_machine_with_no_table_is_refused():
    with pytest.raises(OSError, match="riscv64"):
        filters.workload_filter(False, "riscv64")


@each_machine
def test_other_calling_conventions_are_refused(machine):
    program = filters.workload_filter(False, machine)
    i386, arm, x32_bit = 0x40000003, 0x40000028, 0x40000000
    for number in range(600):
        assert interpret(program, i386, number) == interpret(program, arm, number) == ENOSYS
        assert interpret(program, AUDIT_ARCH[machine], number | x32_bit) == ENOSYS


@each_machine
def test_calls_that_could_loosen_the_sandbox_are_refused(machine):
    verdict = verdicts(machine)
    forbidden = """unshare setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen
        fsconfig fsmount fspick mount_setattr bpf keyctl add_key request_key perf_event_open userfaultfd
        io_uring_setup io_uring_enter io_uring_register open_by_handle_at"""
    for name in forbidden.split():
        assert verdict(name) == EPERM
        assert name not in allowed_syscalls()
    assert verdict("clone3") == verdict("openat2") == ENOSYS
    assert {"read", "socket", "seccomp", "landlock_restrict_self"} <= set(allowed_syscalls())


@each_machine
def test_clone_makes_threads_and_processes_but_no_namespace(machine):
    verdict = verdicts(machine)
    assert verdict("clone", 0x3D0F00) == verdict("clone", 0x4111) == ALLOW
    for bit in (17, 25, 26, 27, 28, 29, 30):
        assert verdict("clone", 1 << bit | 17) == EPERM


@each_machine
@pytest.mark.parametrize("call", ["socket", "socketpair"])
def test_only_unix_ip_and_listing_netlink_sockets_are_allowed(machine, call):
    verdict = verdicts(machine)
    assert [f for f in range(64) if verdict(call, f, 1, 0) == ALLOW] == [1, 2, 10, 16]
    assert [p for p in range(32) if verdict(call, 16, 3, p) == ALLOW] == [0, 4]
    assert verdict(call, HIGH | 40) == NO_FAMILY


@each_machine
def test_typing_into_a_terminal_is_refused_whatever_the_high_bits(machine):
    verdict = verdicts(machine)
    assert verdict("ioctl", 0, 0x5413) == ALLOW
    assert {verdict("ioctl", 0, high | r) for r in (0x5412, 0x541C) for high in (0, HIGH)} == {EPERM}


@each_machine
def test_the_limits_of_init_can_be_read_but_not_set(machine):
    verdict = verdicts(machine)
    assert verdict("prlimit64", 1, 7, 0, 4096) == ALLOW
    assert {verdict("prlimit64", pid, 7, 4096) for pid in (0, 2)} == {ALLOW}
    assert {verdict("prlimit64", pid, 7, new) for pid in (1, HIGH | 1) for new in (4096, HIGH)} == {EPERM}


@each_machine
def test_no_call_gives_a_root_caller_a_set_id_bit(machine):
    as_root, as_user = verdicts(machine, root=True), verdicts(machine)
    calls = [(name, 0) for name in ("chmod", "fchmod", "creat", "mkdir", "mknod")]
    calls += [(name, 0, 0) for name in ("fchmodat", "fchmodat2", "mkdirat", "mknodat")]
    calls += [
        (*call, flag) for call in [("open", 0), ("openat", 0, 0)] for flag in (os.O_CREAT, os.O_TMPFILE)
    ]
    for call in (call for call in calls if call[0] in numbers(machine)):
        assert as_root(*call, 0o4755) == as_root(*call, 0o2755) == EPERM
        assert as_root(*call, 0o1777) == as_user(*call, 0o6755) == ALLOW
    assert as_root("openat", 0, 0, os.O_DIRECTORY, 0o7777) == ALLOW


@each_machine
def test_watching_pauses_calls_on_paths_only(machine):
    program, table, arch = filters.watch_filter(machine), numbers(machine), AUDIT_ARCH[machine]
    assert interpret(program, arch, table["openat"]) == NOTIFY
    assert interpret(program, arch, table["read"]) == ALLOW
    assert interpret(program, arch, table["newfstatat"], 3, 0, 0, filters.AT_EMPTY_PATH) == ALLOW


def confine():
    prctl(NO_NEW_PRIVS, 1)
    seccomp.install(filters.workload_filter(True))


def error_of(act, *, filtered):
    """The error number that `act` meets in a child process; 0 for none."""
    pid = os.fork()
    if pid == 0:
        code = 255
        try:
            if filtered:
                confine()
            act()
            code = 0
        except OSError as error:
            code = error.errno
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def call(name, *arguments):
    return lambda: syscall(name, NUMBERS[name], *arguments)


@pytest.mark.parametrize(
    ("act", "refusal"),
    [
        (call("unshare", 0), errno.EPERM),
        (call("openat2", -100, b".", ctypes.create_string_buffer(24), 24), errno.ENOSYS),
        (lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 16), errno.EAFNOSUPPORT),
    ],
    ids=["unshare", "openat2", "generic netlink"],
)
def test_the_kernel_refuses_what_works_without_the_filter(act, refusal):
    assert error_of(act, filtered=False) == 0
    assert error_of(act, filtered=True) == refusal


def test_the_kernel_refuses_tiocsti_before_it_looks_at_the_descriptor():
    def act():
        fcntl.ioctl(os.pipe()[0], filters.TIOCSTI, b"x")

    assert error_of(act, filtered=False) == errno.ENOTTY
    assert error_of(act, filtered=True) == errno.EPERM


def test_the_kernel_leaves_a_file_without_its_set_id_bit(tmp_path):
    canary = tmp_path / "canary"
    canary.touch(0o600)
    assert error_of(lambda: canary.chmod(0o4600), filtered=True) == errno.EPERM
    assert canary.stat().st_mode & 0o7777 == 0o600
    assert error_of(lambda: canary.chmod(0o4600), filtered=False) == 0
    assert canary.stat().st_mode & 0o7777 == 0o4600


def test_a_filtered_process_can_still_confine_itself():
    def act():
        resource.prlimit(0, resource.RLIMIT_CORE, (0, 0))
        seccomp.install(seccomp.build([Rule(ERRNO | errno.EDOM, "getcwd", why="")], ALLOW))
        os.getcwd()

    assert error_of(act, filtered=True) == errno.EDOM


PYTHON_JOB = """
import asyncio, multiprocessing, os, socket
os.openpty(), socket.if_nameindex(), asyncio.run(asyncio.to_thread(int))
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(sum(pool.map(abs, [-40, 2])))
"""


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("sh", '"$PYTHON" -c "$PYTHON_JOB"'),
        (
            "git",
            "git init -q && git -c user.name=a -c user.email=a@a.test commit -qm 42 --allow-empty; git log",
        ),
        ("gcc", "echo 'int main(){return 42;}' | gcc -xc - && ./a.out; echo $?"),
        ("node", "node -e \"require('fs').promises.readdir('.').then(() => console.log('42'))\""),
        ("strace", "strace -o /dev/null echo 42"),
    ],
)
def test_real_programs_run_under_the_filter(need, tmp_path, program, script):
    need(program)
    env = {"PATH": os.environ["PATH"], "HOME": tmp_path, "PYTHON": sys.executable, "PYTHON_JOB": PYTHON_JOB}
    done = subprocess.run(
        ["sh", "-c", script], cwd=tmp_path, env=env, preexec_fn=confine, capture_output=True
    )
    assert (done.returncode, done.stdout.split()[-1:]) == (0, [b"42"]), done.stderr
