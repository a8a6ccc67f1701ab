"""Runs the command line at the Landlock level, in a process to which user namespaces are refused."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fumehood
from fumehood.kernel import landlock

# Each blocks them for its own process and that one's descendants, and then becomes the command.
BLOCKS = {
    "seccomp": """
from fumehood.kernel import privileges
from fumehood.kernel.seccomp import *
privileges.set_no_new_privs()
new_user = If(0, HAS_ANY_BIT, 0x10000000)
install(build([Rule(EPERM, "clone unshare", new_user, why=""), Rule(ENOSYS, "clone3", why="")], ALLOW))
""",
    "sysctl": """
from fumehood.kernel import namespaces
uid, gid = os.geteuid(), os.getegid()
namespaces.unshare(namespaces.FLAGS["user"])
namespaces.map_ids(uid or 1000, gid or 1000, uid, gid)
namespaces.forbid_user_namespaces()
""",
}


def pytest_collection_modifyitems(config, items):
    """On a kernel that is too old for the level, only its refusal can be tested."""
    here = Path(__file__).parent
    if landlock.abi() < 3:
        left_out = [item for item in items if item.path.parent == here and "too_old" not in item.name]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


class Blocked:
    def __init__(self, workspace, source=None, block="seccomp"):
        self.workspace, self.source, self.block = workspace, source, block

    def start(self, *args, cwd=None):
        program = f"import os, sys\n{BLOCKS[self.block]}\nos.execv(sys.executable, sys.argv[1:])"
        argv = [sys.executable, "-P", "-c", program, sys.executable, "-P", "-m", "fumehood", *map(str, args)]
        env = os.environ | ({"PYTHONPATH": str(self.source)} if self.source else {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, cwd=cwd or self.workspace, env=env, text=True, **pipes)

    def __call__(self, *args, cwd=None):
        with self.start(*args, cwd=cwd) as child:
            stdout, stderr = child.communicate(timeout=60)
        return subprocess.CompletedProcess(args, child.returncode, stdout, stderr)

    def run(self, *args, cwd=None):
        return self("run", "--isolation", "landlock", *args, cwd=cwd)


@pytest.fixture(scope="session")
def with_abi(tmp_path_factory):
    """A copy of the package that asks the kernel for no more than an older Landlock has."""
    copies = {}

    def copy(abi):
        if abi not in copies:
            copies[abi] = tmp_path_factory.mktemp("older")
            shutil.copytree(fumehood.__path__[0], copies[abi] / "fumehood")
            with open(copies[abi] / "fumehood/kernel/landlock.py", "a") as file:
                file.write(f"\n_abi = abi\nabi = lambda: min(_abi(), {abi})\n")
        return copies[abi]

    return copy


@pytest.fixture
def blocked(workspace):
    return Blocked(workspace)


@pytest.fixture(params=["this-abi", "abi-4"])
def either(request, workspace, with_abi):
    """Ubuntu 24.04 came with ABI 4, which has no scope for signals."""
    return Blocked(workspace, with_abi(4) if request.param == "abi-4" else None)


@pytest.fixture
def box(workspace):
    with fumehood.Sandbox(fumehood.Policy.from_dict({"isolation": "landlock"}), workspace) as sandbox:
        yield sandbox


@pytest.fixture
def bystander():
    """A process of the same user, outside."""
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        process.kill()
