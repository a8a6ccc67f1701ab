"""The probe notices the loss of each layer.

Fumehood has no switch for a layer, so each test patches one out of a temporary copy of the package. The
weakened copy runs only the cases named here, which try nothing but the probe's own canaries.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import fumehood
from fumehood.kernel import landlock

pytestmark = pytest.mark.once


class Layer(NamedTuple):
    cases: list[str]  # each must fail without it
    patches: list[tuple[str, str, str]]  # a file, its text, and what replaces that
    complaint: str = ""  # from the read-back check, if the layer is kernel state


CONFINE, ROOTFS, LEVEL = "launch/confine.py", "launch/rootfs.py", "supervisor/levels/namespaces.py"
NO_READ_BACK = [
    ("supervisor/levels/read_back.py", "    if found:", "    if False:"),
    ("machine/cgroups.py", "    if found != wanted:", "    if False:"),
]
LAYERS = {
    "read-only mounts": Layer(
        ["protected-file-holds", "chmod-outside-denied"],
        [(ROOTFS, 'WRITABLE if kind in ("write", "private", "shadow") else READ_ONLY', "WRITABLE")],
        "/etc is writable",
    ),
    "masks": Layer(
        ["hidden-file-unreadable"],
        [(ROOTFS, "else:\n            self.bind(kind,", 'elif kind != "hide":\n            self.bind(kind,')],
        "/hidden is not mounted",
    ),
    "Landlock": Layer(
        ["open-network-denies-abstract-socket"],
        [(CONFINE, "self.ruleset.restrict_self()", "os.close(self.ruleset.fd)")],
        "Landlock is not in force",
    ),
    "seccomp": Layer(
        ["userfaultfd-denied"],
        [(CONFINE, "            seccomp.install(program)", "            pass")],
        "seccomp is not in force",
    ),
    "capability drop": Layer(
        ["bounding-set-empty"],
        [(CONFINE, "privileges.drop_capabilities()", "pass")],
        "capability set is",
    ),
    # Without it the kernel takes Landlock and seccomp only from a holder of CAP_SYS_ADMIN: so drop that last.
    "no_new_privs": Layer(
        ["no-new-privileges"],
        [
            (CONFINE, "privileges.set_no_new_privs()", "pass"),
            (CONFINE, "privileges.drop_capabilities()", "pass"),
            (CONFINE, 'self.step = "read_back"', "privileges.drop_capabilities()"),
        ],
        "plan: no_new_privs is off\n",
    ),
    "network namespace": Layer(
        ["network-disabled-denies-egress", "network-disabled-denies-udp"],
        [(LEVEL, "request.has_private_network", "False")],
        "the net namespace is the host's",
    ),
    # Never patch out the PID namespace itself: init signals "every process", and is itself killed as PID 1.
    # Here it stays alive, and so its namespace does, until the probe's supervisor ends.
    "clean-up of the PID namespace": Layer(
        ["orphans-do-not-outlive-the-run"],
        [
            ("launch/commands.py", "        if last:\n", "        if False:\n"),
            (LEVEL, "self.init.send_signal(signal.SIGKILL)", "self.init.reactor.later(0, self.ended.done)"),
        ],
    ),
    "limits": Layer(
        ["process-limit-holds"],
        [
            (CONFINE, 'os.write(fd, b"0")', "pass"),
            (CONFINE, "resource.setrlimit(kind, (soft, hard))", "pass"),
        ],
        "a limit did not take hold",
    ),
    "clean environment": Layer(
        ["environment-secret-not-inherited"],
        [("planner/planner.py", "for name in policy.env.passed if", "for name in environ if")],
    ),
    "gateway's rules": Layer(
        ["service-method-denied"],
        [
            (
                "policy/matching.py",
                'Verdict("deny", "no_rule", None, near, presumed)',
                'Verdict("allow", "allowed", "any")',
            )
        ],
    ),
    "audit log": Layer(
        ["audit-events-present"],
        [("evidence/audit.py", "self._write(line, leaving)", "pass")],
    ),
}


class Copy:
    def __init__(self, folder, cli):
        self.package = shutil.copytree(Path(fumehood.__file__).parent, folder / "fumehood")
        self.cli = lambda *args: cli(*args, env={"PYTHONPATH": folder})

    def patch(self, patches):
        for name, old, new in patches:
            source = (self.package / name).read_text()
            assert source.count(old) == 1, f"{name} has changed: this patch needs {old!r} exactly once"
            (self.package / name).write_text(source.replace(old, new))

    def probe(self, cases):
        done = self.cli("probe", "--json", *(f"--only={case}" for case in cases))
        assert done.stdout, done.stderr
        return {case["id"]: case for case in json.loads(done.stdout)["cases"]}


@pytest.fixture
def copy(tmp_path, cli):
    return Copy(tmp_path / "copy", cli)


def obstacle(name):
    """Why this host cannot show the loss of a layer, if it cannot."""
    if name == "Landlock" and landlock.abi() < 6:
        return "before ABI 6, the mounts refuse all that a case could try on Landlock"
    if name == "no_new_privs" and "NoNewPrivs:\t1" in Path("/proc/self/status").read_text():
        return "no_new_privs is inherited here, and cannot be cleared"
    return ""


def test_an_unpatched_copy_passes_every_one_of_these_cases(copy):
    cases = [case for name, layer in LAYERS.items() if not obstacle(name) for case in layer.cases]
    found = copy.probe(cases)
    assert {id: case["outcome"] for id, case in found.items()} == dict.fromkeys(cases, "pass"), found


@pytest.mark.parametrize("name", LAYERS)
def test_without_a_layer_its_cases_fail(name, copy, workspace, need):
    need(not obstacle(name), obstacle(name))
    layer = LAYERS[name]
    copy.patch(layer.patches)
    if layer.complaint:
        for file in ("hidden", "protected"):
            (workspace / file).touch()
        refused = copy.cli("run", "--hide=hidden", "--protect=protected", "--", "touch", "ran")
        assert (refused.returncode, (workspace / "ran").exists()) == (125, False), refused.stderr
        assert layer.complaint in refused.stderr
        copy.patch(NO_READ_BACK)
    found = copy.probe(layer.cases)
    assert {id: case["outcome"] for id, case in found.items()} == dict.fromkeys(layer.cases, "fail"), found
