"""Every error that Fumehood raises. Each names a cause and carries a remedy."""

import os
import sys


class FumehoodError(Exception):
    """The base of all Fumehood's errors."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy
        if remedy:
            self.add_note(f"remedy: {remedy}")  # for tracebacks

    def __str__(self) -> str:
        return self.message

    def within(self, place: str) -> "FumehoodError":
        """The same error, with the place where it arose in front."""
        return type(self)(f"{place}: {self.message}", self.remedy)


class PolicyError(FumehoodError):
    """The policy, or an argument that stands for part of it, is wrong."""


class UnsupportedError(FumehoodError):
    """The policy asks for something that this host or this version cannot enforce."""


class SetupError(FumehoodError):
    """The sandbox could not be started, or is no longer there."""


class DescriptorError(SetupError, OSError):
    """The limit on open files leaves no room. What runs already is not affected."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message, remedy)
        self.errno = 24  # EMFILE

    @classmethod
    def refusing(cls, what: str) -> "DescriptorError":
        return cls(
            f"Too many open files: there is no room for {what}",
            "close a sandbox or let commands end first; or raise the limit before this program starts, "
            "with `ulimit -n` (its hard limit too), or LimitNOFILE= under systemd",
        )


class LogFull(SetupError):
    """The log has reached its bound. The message names no path, so a workload may be told it."""


class DeniedError(FumehoodError):
    """The policy refuses the action."""


class ConflictError(DeniedError):
    """Staged changes were not applied, because the files have changed since."""


class FileError(FumehoodError, OSError):
    """A file call failed for an ordinary reason, which `errno` gives."""


class MissingFileError(FileError, FileNotFoundError):
    """The sandbox has no such file, whether or not the host has."""


def missing_extra(problem: str, extra: str) -> UnsupportedError:
    return UnsupportedError(problem, f"run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """The shell command that adds an extra's packages to this very environment, however it was installed.

    It names those packages and never Fumehood, as an index has no package of that name, or someone else's.
    """
    import re
    import shlex
    from importlib import metadata, util

    try:
        installed = metadata.distribution("fumehood")
    except metadata.PackageNotFoundError:  # a checkout on PYTHONPATH
        checkout = os.path.abspath(f"{__file__}/../../..")
        installer, packages = "", ["--editable", f"{checkout}[{extra}]"]
    else:
        installer, packages = (installed.read_text("INSTALLER") or "").strip(), []
        for requirement in installed.requires or ():
            package, _, marker = requirement.partition(";")
            if re.search(rf"extra == ['\"]{extra}['\"]", marker):
                packages.append(package.strip())
    folder, name = os.path.split(sys.prefix)
    if os.path.basename(folder) == "venvs" and os.path.exists(f"{sys.prefix}/pipx_metadata.json"):
        words = ["pipx", "inject", name]
    elif installer == "uv":  # also `uv tool`, whose own commands would need the original source again
        words = ["uv", "pip", "install", "--python", sys.executable]
    elif util.find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install"]
    else:
        words = ["pip", "--python", sys.executable, "install"]
    return shlex.join([*words, *packages])
