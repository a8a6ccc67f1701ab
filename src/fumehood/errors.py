"""Every error that Fumehood raises. Each names a cause and carries a remedy."""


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


class DeniedError(FumehoodError):
    """The policy refuses the action."""


class ConflictError(DeniedError):
    """Staged changes were not applied, because the files have changed since."""


class FileError(FumehoodError, OSError):
    """`read_file` or `write_file` failed for an ordinary reason, which `errno` gives."""


class MissingFileError(FileError, FileNotFoundError):
    """The sandbox has no such file, whether or not the host has."""
