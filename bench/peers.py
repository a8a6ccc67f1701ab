"""The other sandboxes, each with a writable workspace and no network. Nothing here imports Fumehood."""

import os
from functools import cache

from bench.harness import TRUE, spawn, succeeded

SYSTEM = [path for path in ("/usr", "/etc", "/bin", "/lib", "/lib64") if os.path.exists(path)]


@cache
def bubblewrap_argv(workspace: str) -> list[str]:
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for path in SYSTEM:
        argv += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return [*argv, "--bind", workspace, workspace, TRUE]


def run_bubblewrap(workspace: str) -> None:
    spawn(bubblewrap_argv(workspace))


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
