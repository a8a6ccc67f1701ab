"""Has the product make one sample of each stored format. As root: python make_samples.py samples/RELEASE

The folder must hold `written/`, the files that a user would write. Samples are signed, so they cannot be
cleaned afterwards: they are made in private namespaces, under /srv, with no cgroups and a made-up kernel
release. A folder named `chain` gets only a continued stage, a format that is newer than the first release.
"""

import json
import os
import shutil
import stat
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import fumehood
from fumehood.workspace.files.host import boot_id
from fumehood.workspace.staging import creation

STATE, PROJECT, WRITTEN = Path("/srv/state"), Path("/srv/project"), Path("/srv/written")
ENV = {"PATH": "/usr/bin:/bin", "HOME": "/srv/home", "FUMEHOOD_HOME": str(STATE)}
EDITS = "echo after > edited; rm removed; mkdir new; echo added > new/file; ln -s edited link"
RULES = {"audit": {"keep": "always"}, "rules": [{"name": "edits", "effect": "allow", "action": "file:*"}]}
ANY_BOOT = b"00000000-0000-0000-0000-000000000000"
ANONYMOUS = """
import contextlib, os, fumehood.__main__
real, scan = os.uname(), os.scandir
os.scandir = lambda at=".": (  # the rest of /proc would tell which kernel this is
    contextlib.nullcontext([e for e in scan(at) if e.name == "kmsg"]) if at == "/proc" else scan(at)
)
os.uname = lambda: os.uname_result((real.sysname, "sample", "6.12.0", "", real.machine))
fumehood.__main__.main()
"""
# Both processes of an apply die, just after the first rename.
INTERRUPTED = """
import os, fumehood
from fumehood.workspace.applying import apply
apply.FINISHER = (
    "import os; from fumehood.workspace.applying import journal; rename = journal._rename; "
    "journal._rename = lambda *names: (rename(*names), os._exit(0)); " + apply.FINISHER
)
apply._complete_or_undo = lambda folder: os._exit(0)
fumehood.Store().apply("last")
"""


def output(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def cli(*args):
    return output(sys.executable, "-c", ANONYMOUS, *args)


def keep(source, target):
    """Without what git cannot hold: an overlay's work folder and whiteouts."""

    def unfit(folder, names):
        return [n for n in names if n == "work" or stat.S_ISCHR(os.lstat(f"{folder}/{n}").st_mode)]

    shutil.copytree(source, target, symlinks=True, ignore=unfit)


def staged_run(method):
    shutil.rmtree(PROJECT, ignore_errors=True)
    PROJECT.mkdir()
    for name in ("edited", "removed"):
        (PROJECT / name).write_text("before\n")
    policy = fumehood.Policy.from_dict({**RULES, "filesystem": {"mode": "staged", "staging": method}})
    return fumehood.run(EDITS, policy, PROJECT).sandbox_id


def make_continued(out):
    """A stage of format 2. Only the first run's policy has the rule `edits`."""
    first = staged_run("copy")
    id = fumehood.run("echo later > more", continues=first).sandbox_id
    keep(STATE / "staged" / id, out / "staged" / id)
    header = out / "staged" / id / "stage"
    header.write_bytes(header.read_bytes().replace(boot_id().encode(), ANY_BOOT))
    keep(STATE / "continued", out / "continued")
    facts = {"first": first, "diff_hash": fumehood.Store().diff(id)["hash"]}
    (out / "chain.json").write_text(json.dumps(facts, indent=1) + "\n")
    fumehood.Store().discard(id)


def make(out):
    shutil.copytree(out / "written", WRITTEN)
    (WRITTEN / "out").mkdir()
    os.chdir(WRITTEN / "out")
    policy = tomllib.loads((WRITTEN / "policy.toml").read_text())
    (out / "written/policy.json").write_text(json.dumps(policy, indent=1) + "\n")
    facts = {"policy_hash": fumehood.Policy.load(WRITTEN / "policy.toml").digest()}
    logs = facts["logs"] = {}

    result = cli("run", "--json", "--label", "job=sample", "--", "sh", "-c", "echo out; echo err >&2")
    logs["run"] = json.loads(result)["sandbox_id"]
    (out / "result.json").write_text(result)
    (out / "attestation.json").write_text(cli("attest", logs["run"]))
    (out / "public.pem").write_text(cli("key"))
    shutil.copyfile(STATE / "signing.key", out / "throwaway-test-only.key")

    with fumehood.Guard(WRITTEN / "guard.toml") as guard:
        for amount in (3, 4.5):
            guard.authorize("tool:call", "pay", {"args": {"amount": amount}})
        logs["guard"] = guard.id
    shutil.copyfile(STATE / "budgets.sqlite", out / "budgets.sqlite")
    logs["compose"] = json.loads(cli("compose", "--json", WRITTEN / "compose.toml"))["id"]
    print(
        cli(
            "run", "--policy", WRITTEN / "mcp.toml", "--", "sh", "-c", (WRITTEN / "list-tools.sh").read_text()
        )
    )
    keep(STATE / "pins", out / "pins")

    for method in ("overlay", "copy"):
        id = staged_run(method)
        keep(STATE / "staged" / id, out / method / id)
        facts["diff_hash"] = fumehood.Store().diff(id)["hash"]
        logs["apply"] = Path(fumehood.Store().apply(id)["audit_log"]).stem
    make_continued(out / "chain")
    id = staged_run("copy")
    output(sys.executable, "-c", INTERRUPTED)
    keep(STATE / "staged" / id, out / "interrupted" / id)
    keep(PROJECT, out / "interrupted-workspace")

    every_key = fumehood.Policy.load(WRITTEN / "policy.toml")  # cannot run: it names what does not exist
    creation.begin(str(STATE), "sb_everykey", str(PROJECT), every_key, overlay=True, hidden={})
    shutil.copyfile(STATE / "staged/sb_everykey/stage", out / "stage-with-every-key")

    socket = STATE / "serve.sock"
    with subprocess.Popen([sys.executable, "-m", "fumehood", "serve", "--mode", "ephemeral"]) as server:
        try:
            while server.poll() is None and not socket.exists():
                time.sleep(0.5)
            body = '{"command": "echo stored; exit 3"}'
            print(output("curl", "-sS", "--unix-socket", socket, "localhost/v1/run", "--json", body))
        finally:
            server.terminate()
    keep(STATE / "results", out / "results")

    (out / "logs").mkdir()
    for id in logs.values():
        shutil.copyfile(STATE / f"logs/{id}.jsonl", out / f"logs/{id}.jsonl")
    (out / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if (folder / "facts.json").exists() or (folder / "chain.json").exists():
        sys.exit(f"{folder} is frozen: give a new release a new folder")
    if sys.argv[2:] != ["inside"]:
        private = ["unshare", "--mount", "--uts", "--cgroup"]
        os.execve("/usr/bin/unshare", [*private, sys.executable, __file__, folder, "inside"], ENV)
    for covered in ("/srv", "/sys/fs/cgroup"):
        output("mount", "-t", "tmpfs", "-o", "mode=755", "none", covered)
    os.umask(0o022)
    os.mkdir(ENV["HOME"])
    (make_continued if folder.name == "chain" else make)(folder)
