"""What the adapters for other projects' sandboxes share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from fumehood.apps.probe.runtime import SECRET_VARIABLE, CommandRuntime, Invocation, Observation
from fumehood.errors import SetupError

DRIVERS = Path(__file__).with_name("drivers")


def output_of(*argv: str) -> str:
    """What the command prints, or nothing if it fails."""
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


class Peer(CommandRuntime):
    install = ""  # how to get it

    def missing(self, what: str) -> SetupError:
        return SetupError(f"cannot probe {self.name}: {what} is not installed", remedy=self.install)

    def program(self, name: str) -> str:
        if not (found := shutil.which(name)):
            raise self.missing(name)
        return os.path.abspath(found)

    def run(self, request: Invocation) -> Observation:
        # A peer has no way to be told what it lacks, so dropping the request would be our fault.
        if lacking := (request.features() | {f"network.{request.network}"}) - self.supports:
            return Observation(refused=f"{self.name} has no setting for {', '.join(sorted(lacking))}")
        return super().run(request)


class Library(Peer):
    """A sandbox that is a library. A script in drivers/ reads a job, runs it, and writes what it was told."""

    def driver(self) -> list[str]:
        raise NotImplementedError

    def settings(self, request: Invocation) -> dict[str, object]:
        raise NotImplementedError

    def command(self, request: Invocation) -> list[str]:
        os.makedirs(temporary(request), exist_ok=True)
        job = {"request": request, "settings": self.settings(request), "secret": SECRET_VARIABLE}
        Path(request.scratch, "job.json").write_bytes(msgspec.json.encode(job))
        return [*self.driver(), f"{request.scratch}/job.json", f"{request.scratch}/told.json"]

    def run(self, request: Invocation) -> Observation:
        seen, told = super().run(request), Path(request.scratch, "told.json")
        if not told.exists():
            return seen
        return msgspec.structs.replace(seen, **msgspec.json.decode(told.read_bytes()))


class PythonLibrary(Library):
    """Found in this Python, or in the `python3` on PATH, so that it need not be installed beside Fumehood."""

    package = ""
    _python = ""

    def version(self) -> str:
        code = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"
        for python in filter(None, (sys.executable, shutil.which("python3"))):
            if version := output_of(python, "-I", "-c", code, self.package):
                self._python = os.path.abspath(python)
                return version
        raise self.missing(f"the Python package {self.package}")

    def driver(self) -> list[str]:
        if not self._python:
            self.version()
        return [self._python, "-I", str(DRIVERS / f"run_{self.name}.py")]


def temporary(request: Invocation) -> str:
    """TMPDIR, for a peer with no private /tmp. Granting the real one would grant the canaries too."""
    return f"{request.scratch}/tmp"


def writable(request: Invocation) -> list[str]:
    """For a peer with no private /tmp or /dev: the workspace, and what everyday programs write there."""
    devices = existing("/dev/null", "/dev/ptmx", "/dev/pts", "/dev/shm")
    return [temporary(request), *devices, *([] if request.read_only else [request.workspace])]


def clean_environment(request: Invocation, tmp: str) -> dict[str, str]:
    return {"PATH": request.environ.get("PATH", os.defpath), "HOME": tmp, "TMPDIR": tmp} | request.env


def in_workspace(request: Invocation, paths: list[str]) -> list[str]:
    return [os.path.join(request.workspace, path) for path in paths]


def existing(*paths: str) -> list[str]:
    return [path for path in paths if os.path.exists(path)]
