"""A fresh sandbox for one trivial command: a writable workspace, no network."""

import os
from functools import partial

import fumehood
from bench.harness import TRUE, Comparison, spawn, succeeded

SYSTEM = [path for path in ("/usr", "/etc", "/bin", "/lib", "/lib64") if os.path.exists(path)]


def bubblewrap_argv(workspace: str) -> list[str]:
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for path in SYSTEM:
        argv += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return [*argv, "--bind", workspace, workspace, TRUE]


def run_sandlock(workspace: str) -> None:
    from sandlock import Sandbox

    succeeded(Sandbox(fs_readable=SYSTEM, fs_writable=[workspace], cwd=workspace).run([TRUE]))


def run_nono(workspace: str) -> None:
    from nono_py import AccessMode, CapabilitySet, sandboxed_exec

    grants = CapabilitySet()
    for path in SYSTEM:
        grants.allow_path(path, AccessMode.READ)
    grants.allow_path(workspace, AccessMode.READ_WRITE)
    grants.block_network()
    succeeded(sandboxed_exec(grants, [TRUE], cwd=workspace, enforcement_mode="seccomp"))


def comparisons(folder):
    workspace = str(folder)
    pair = {
        "fumehood": lambda: succeeded(fumehood.run(["true"], workspace=workspace)),
        "bubblewrap": partial(spawn, bubblewrap_argv(workspace)),
    }
    # Back to back, so that what a launch does for the next one cannot hide in another contender's turn.
    yield Comparison("A fresh sandbox", pair, baseline="bubblewrap", rounds=40, burst=11, target=1.3)

    # Apart, because these fork this process, which slows whoever runs next with page faults.
    others = {"sandlock": partial(run_sandlock, workspace), "nono-py": partial(run_nono, workspace)}
    yield Comparison(
        "Beside sandboxes without namespaces", pair | others, baseline="bubblewrap", rounds=10, burst=11
    )
