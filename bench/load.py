"""CPU time for many commands or staged symlinks, against Fumehood itself with a tenth of them."""

import resource
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import fumehood
from bench.harness import Comparison, succeeded
from bench.scale import LINEAR
from fumehood.api import client

FILE_RULES = {
    "filesystem": {"mode": "staged"},
    "rules": [{"effect": "deny", "action": "file:write", "resource": "deploy/**"}],
}
PACKAGES = """
import os, sys
os.mkdir("node_modules")
for n in range(int(sys.argv[1])):
    os.makedirs(f"store/p{n}")
    open(f"store/p{n}/index.js", "w").close()
    os.symlink(f"../store/p{n}", f"node_modules/p{n}")
"""


def cpu_ms(box):
    """Of the supervisor and the sandbox's init."""
    total = 0
    for pid in (client.link().pid, box.attest()["pid"]):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError):
                total += int((task / "schedstat").read_text().split()[0])
    return total / 1e6


def cancel(_, count):
    with fumehood.Sandbox() as box:
        running = [box.start(["sleep", "600"]) for _ in range(count)]
        began = cpu_ms(box)
        for process in running:
            process.kill()  # `cancel` would wait for each
        if {process.wait().status for process in running} != {"cancelled"}:
            raise RuntimeError("a command was not cancelled")
        spent = cpu_ms(box) - began
        succeeded(box.run(["true"]))
        return spent


def variables(_, count):
    with fumehood.Sandbox() as box:
        began = cpu_ms(box)
        for number in range(count):
            succeeded(box.run(["true"], env={"TOKEN": f"value-{number:020}"}))
        return cpu_ms(box) - began


def apply(folder, count):
    with tempfile.TemporaryDirectory(dir=folder) as workspace:
        policy = fumehood.Policy.from_dict(FILE_RULES)
        succeeded(result := fumehood.run(["python3", "-c", PACKAGES, str(count)], policy, workspace))
        began = time.process_time()
        fumehood.Store().apply(result.sandbox_id)
        return (time.process_time() - began) * 1000


WORK = [
    ("commands, cancelled together", cancel, 40, 7),
    ("commands, each with its own `env` value", variables, 300, 3),
    ("symlinked packages: `apply` with a file rule", apply, 200, 3),
]


def comparisons(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for title, work, few, rounds in WORK:
        contenders = {f"{count:,}": partial(work, folder, count) for count in (few * 10, few)}
        yield Comparison(f"{few * 10:,} {title}", contenders, {f"{few:,}": LINEAR}, rounds, "ms")
