"""What a workload wrote is parsed only in a confined process, which can fail without any loss."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from fumehood import Store
from fumehood.ipc.forkserver import ForkServer
from fumehood.ipc.plan import GitAccess
from fumehood.kernel import landlock
from fumehood.workspace.parser import calls, client
from fumehood.workspace.parser.client import Parser, ParserError, ask
from tests.support.repositories import approve, commit, git, put, waiting

PARSERS = ("gitconfig", "gitkeys", "gitindex", "gitrefs", "config_copies", "scripts", "history", "ls_files")
FORBIDDEN = {f"fumehood.workspace.git.{name}" for name in (*PARSERS, "command", "ignored")}
WORK = """
git config user.name Changed; git config alias.x status
git switch -qc side; echo 'echo hi' > .envrc; git add .envrc; git commit -qm Side; git switch -q main
echo 'echo git-lfs' > .git/hooks/pre-commit
git init -q inner; git -C inner config core.pager less
mkdir build; echo out > build/out; sleep 0.03; touch README.md; git status -s > /dev/null
"""
# The command line forks the supervisor, which then notes all that it has loaded, loads and starts.
SPY = """
import os, sys
def note(*words):
    with open({log!r}, "a") as file:
        print(*words, file=file)
class Finder:
    def find_spec(name, *_):
        note(name)
def in_supervisor():
    note(*sys.modules)
    sys.meta_path.insert(0, Finder)
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and note(event))
os.register_at_fork(after_in_child=in_supervisor)
"""
NO_PARSER = """
from fumehood.workspace.parser import client
client.mismatches = lambda ready: ["Landlock is not in force"]
"""
IS_SECRET = calls.MayHoldSecret(b"[http]\nextraHeader = fake\n")


def run_patched(change, *args, cwd):
    program = f"{change}\nfrom fumehood.__main__ import main; main()"
    return subprocess.run(
        [sys.executable, "-c", program, "run", *args], cwd=cwd, capture_output=True, text=True
    )


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.fixture
def server_with(monkeypatch):
    """Has parser processes come from a real server, after one change to it."""
    started = []

    class Changed(ForkServer):
        def start(self):
            self.sock, theirs = socket.socketpair()
            program = f"import os; os.dup2({theirs.fileno()}, 3)\n"
            program += f"from fumehood.workspace.parser import confine, server\n{self.module}\nserver.main()"
            with theirs:
                started.append(subprocess.Popen([sys.executable, "-c", program], pass_fds=[theirs.fileno()]))
            return self.sock

    yield lambda change: monkeypatch.setattr(client, "_server", Changed(change, site=True))
    client._server.detach()
    for process in started:
        process.wait()


@pytest.mark.parametrize("flags", [[], ["--mode", "staged"], ["--isolation", "landlock"]])
def test_the_supervisor_loads_no_parser_and_runs_no_git(repo, tmp_path, flags, need):
    need("landlock" not in flags or landlock.abi() >= 3, "Linux 6.2")
    commit(repo, {".gitignore": "build/\n"})
    log = tmp_path / "loaded"
    done = run_patched(SPY.format(log=str(log)), *flags, "--", "sh", "-ec", WORK, cwd=repo)
    assert done.returncode == 0, done.stderr
    loaded = set(log.read_text().split())
    assert {"fumehood.supervisor.server", "fumehood.workspace.parser.client"} <= loaded
    assert not loaded & {*FORBIDDEN, "subprocess.Popen"}
    (run,) = Store().list()
    if "staged" in flags:
        assert {".git/config", ".git/hooks/pre-commit", "inner/.git/config"} <= waiting(run["id"])
    else:
        assert git(repo, "config", "user.name") == "Changed" and run["checkpoint"]
        assert "pager" not in (repo / "inner/.git/config").read_text()
        assert "repositoryformatversion" in (repo / "inner/.git/config").read_text()


def test_a_run_that_only_edits_a_file_starts_no_parser(repo, tmp_path):
    started = tmp_path / "started"
    change = f"{NO_PARSER}client.mismatches = lambda ready: open({str(started)!r}, 'w').close()"
    for script, is_needed in (("echo edited > README.md", False), ("git config user.name Changed", True)):
        assert run_patched(change, "--", "sh", "-c", script, cwd=repo).returncode == 0
        assert started.exists() == is_needed


def test_without_a_confined_parser_every_change_waits_for_review(repo):
    script = "git config user.name Changed; git init -q inner"
    done = run_patched(NO_PARSER, "--no-checkpoint", "--", "sh", "-ec", script, cwd=repo)
    assert done.returncode == 0, done.stderr
    (run,) = Store().list()
    assert git(repo, "config", "user.name") == "Test" and not (repo / "inner/.git/config").exists()
    assert waiting(run["id"]) == {".git/config", "inner/.git/config"}
    approve(run["id"])
    assert git(repo, "config", "user.name") == "Changed" and (repo / "inner/.git/config").exists()


def test_without_a_confined_parser_a_launch_that_needs_one_is_refused(repo):
    commit(repo, {"part/file": "x"})
    done = run_patched(NO_PARSER, "--", "touch", "ran", cwd=repo / "part")
    assert done.returncode and "is not confined" in done.stderr and not (repo / "part/ran").exists()
    assert run_patched("", "--", "touch", "ran", cwd=repo / "part").returncode == 0


def test_git_reads_only_what_it_is_given(repo, outside):
    put(repo, {"public": "a\n", ".env": "a\n", "state/signing.key": "a\n", "a": ""})
    (repo / "link").symlink_to(outside)
    hidden = (bytes(repo / ".env"), bytes(repo / "state"))
    with Parser(GitAccess(readable=(bytes(repo), bytes(repo / "link")), hidden=hidden)) as parser:

        def ignored_by(path):
            options = [b"--others", b"--ignored", b"--exclude-from=" + bytes(path)]
            return parser.ask(calls.ListFiles(bytes(repo / ".git"), bytes(repo), options, b""))

        assert b"a" in ignored_by(repo / "public")
        for path in (repo / ".env", repo / "state/signing.key", outside / "canary"):
            with pytest.raises(ParserError, match="exclude file"):
                ignored_by(path)


def test_git_can_read_the_files_that_its_settings_name(repo, home, fh):
    put(
        home,
        {"ignored": "build/\n", "more": "[core]\nexcludesFile = ~/ignored\n", "work": "[gc]\nauto = 0\n"},
    )
    git(repo, "config", "--global", "include.path", "more")
    git(repo, "config", "include.path", "~/work")
    assert fh("--", "sh", "-c", "mkdir build; touch build/out kept", cwd=repo).returncode == 0
    (run,) = Store().list()
    rows = {row["path"]: row["ignored"] for row in Store().diff(run["id"])["changes"]}
    assert rows["build/out"] and not rows["kept"]


@pytest.mark.parametrize("can_run_git", [False, True])
def test_a_parser_cannot_write_connect_or_signal(workspace, server_with, can_run_git):
    (canary := workspace / "canary").write_text("canary")
    server_with(f"""
import socket
path = {str(canary)!r}
ACTS = [
    lambda: os.close(os.open(path, os.O_RDONLY)),
    lambda: os.open(path, os.O_WRONLY),
    lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
    lambda: os.chmod(path, 0o777),
    lambda: os.unlink(path),
    lambda: socket.socket(),
    lambda: os.kill({os.getpid()}, 0),
    lambda: os.open("/proc/{os.getpid()}/environ", os.O_RDONLY),
]
server.answer = lambda call, git: ACTS[int(call.config)]() is None
""")
    before = canary.stat()
    with Parser(GitAccess(readable=(b"/",)) if can_run_git else None) as parser:
        if can_run_git:
            assert parser.ask(calls.MayHoldSecret(b"0"))
        for act in range(can_run_git, 8):
            with pytest.raises(ParserError, match=r"Errno (1|13|38)\]"):
                parser.ask(calls.MayHoldSecret(b"%d" % act))
    assert canary.stat() == before


def test_a_parser_has_none_of_its_owners_variables(monkeypatch):
    monkeypatch.setenv("FAKE_SECRET", "fake")
    monkeypatch.setattr(client, "_server", server := ForkServer("workspace.parser.server", site=True))
    with Parser() as parser:
        assert parser.ask(IS_SECRET)
        assert b"FAKE_SECRET" not in Path(f"/proc/{parser.pid}/environ").read_bytes()
    server.reap()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            "confine.landlock.Ruleset.restrict_self = lambda self: os.close(self.fd)",
            "Landlock is not in force",
        ),
        ("confine.seccomp.install = len", "seccomp is not in force"),
        ("confine.landlock.abi = lambda: 1", "not confined: .*too old"),
        ("server.answer = lambda call, git: 'yes'", "Expected `bool`"),
        ("server.answer = lambda call, git: bytes(5000)", "too long"),
        ("server.answer = lambda call, git: os._exit(0)", "it has ended"),
    ],
)
def test_a_parser_that_is_unconfined_or_answers_badly_is_refused(server_with, monkeypatch, change, words):
    monkeypatch.setattr(client, "MAX_ANSWER", 4000)
    assert ask(IS_SECRET) is True
    server_with(change)
    with pytest.raises(ParserError, match=words):
        ask(IS_SECRET)


def test_a_killed_parser_or_server_is_replaced(eventually):
    with Parser() as parser:
        for victim in (lambda: parser.pid, lambda: client._server.pid):
            assert parser.ask(IS_SECRET)
            pid = parser.pid
            os.kill(victim(), signal.SIGKILL)
            eventually(lambda pid=pid: not is_alive(pid))
        assert parser.ask(IS_SECRET)


def test_a_killed_owner_leaves_no_process_even_if_git_is_stuck(repo, eventually):
    (repo / ".git/index").unlink()
    os.mkfifo(repo / ".git/index")
    program = f"""
from fumehood.ipc.plan import GitAccess
from fumehood.workspace.parser import calls, client
top = {bytes(repo)!r}
client.ask(calls.TrackedFiles(top + b"/.git", top, None), GitAccess(readable=(top,)))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        line = [owner.pid]
        for _ in ("server", "parser", "git"):
            line += eventually(lambda parent=line[-1]: children(parent))
        owner.kill()
    eventually(lambda: not any(map(is_alive, line)))
