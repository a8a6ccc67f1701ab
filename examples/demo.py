"""Builds, tests and commits in a sandbox, shows what it cannot reach, and verifies the audit log.

Run it with `make demo`. Everything happens in a temporary folder, and each step's outcome is checked.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = {
    ".gitignore": "answer\n",
    "answer.c": '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 7); }\n',
    "Makefile": 'test: answer\n\ttest "$$(./answer)" = 42\n\t@echo "test passed"\n',
}


def step(title):
    print(f"\n== {title}", flush=True)


def expect(condition, promise):
    if not condition:
        sys.exit(f"FAILED: {promise}")
    print(f"   checked: {promise}", flush=True)


def fumehood(*args, **options):
    print(f"$ fumehood {shlex.join(args)}", flush=True)
    return subprocess.run([sys.executable, "-m", "fumehood", *args], stdin=subprocess.DEVNULL, **options)


def git(*args):
    return subprocess.run(["git", *args], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def make_repository():
    git("init", "-q", "-b", "main")
    git("config", "user.name", "Demo")
    git("config", "user.email", "demo@example.test")
    git("commit", "-q", "--allow-empty", "-m", "Start")
    for name, text in PROJECT.items():
        Path(name).write_text(text)


def do_real_work():
    step("Build and test, with no flags")
    if shutil.which("cc") or os.environ.get("CI") == "true":
        built = fumehood("run", "--", "make", "test").returncode == 0
        expect(built and Path("answer").exists(), "the program is built and its test passes")
    else:
        print("SKIPPED: there is no C compiler")

    step("Commit")
    fumehood("run", "--", "sh", "-c", 'git add . && git commit -m "Add the answer"')
    expect(git("log", "-1", "--format=%s") == "Add the answer", "the commit is in the real repository")


def reach_outside(canary):
    step("Read and write a file outside the workspace; --watch records each refusal")
    script = f"cat {canary}; echo changed > {canary}"
    finished = fumehood("run", "--watch", "--json", "--", "sh", "-c", script, stdout=subprocess.PIPE)
    result = json.loads(finished.stdout)
    shown = ("status", "exit_code", "stdout", "stderr", "elapsed_s", "denials", "audit_log")
    print(json.dumps({field: result.get(field) for field in shown}, indent=2))
    expect(result["status"] == "exited", "the command ran")
    expect("private" not in result["stdout"], "the file was not read")
    expect(canary.read_text() == "private\n", "the file was not changed")
    expect(any(canary.name in denial["resource"] for denial in result["denials"]), "the result says why")
    return Path(result["audit_log"])


def verify(log, edited):
    step("The audit log of that run")
    events = fumehood("audit", "last", "--json", stdout=subprocess.PIPE, check=True).stdout
    for event in map(json.loads, events.splitlines()):
        gist = (event.get(field) for field in ("effect", "action", "resource", "status"))
        print(f"   {event['seq']}  after {event['prev'][:8]}  {event['type']}", *filter(None, gist))
    expect(fumehood("verify", str(log)).returncode == 0, "its chain and signature hold")

    step("The same log, less one line")
    first, _, *rest = log.read_bytes().splitlines(keepends=True)
    edited.write_bytes(b"".join([first, *rest]))
    expect(fumehood("verify", str(edited)).returncode == 1, "the edit is caught")


def main():
    if not shutil.which("git"):
        sys.exit("The demo needs git.")
    with tempfile.TemporaryDirectory(prefix="demo-") as scratch:
        folder = Path(scratch)
        os.environ.pop("FUMEHOOD_POLICY", None)
        os.environ.update(FUMEHOOD_HOME=str(folder / "state"), GIT_CONFIG_GLOBAL=os.devnull)
        canary = folder / "outside" / "canary"
        canary.parent.mkdir()
        canary.write_text("private\n")
        (folder / "project").mkdir()
        os.chdir(folder / "project")

        make_repository()
        do_real_work()
        verify(reach_outside(canary), folder / "edited.jsonl")
    print("\nNow in a project of your own: fumehood run -- COMMAND")


if __name__ == "__main__":
    main()
