"""What a caller passes to a sandbox, a pool or a fleet: checked, and turned into plain data."""

import os
from collections.abc import Mapping, Sequence

from fumehood.errors import PolicyError
from fumehood.policy import Policy

Path = str | os.PathLike[str]
Command = str | Sequence[Path]
Duration = float | str
DEFAULT_POLICY = Policy()
MAX_READ = 1 << 30  # the workload chooses a file's size, and a sparse one costs it nothing
MAX_OFFSET = 1 << 62  # with any size added, still an offset to the kernel


def as_policy(policy: Policy | Path | None) -> Policy:
    if policy is None or isinstance(policy, Policy):
        return policy or DEFAULT_POLICY
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    raise PolicyError(
        f"a {type(policy).__name__} is not a policy", remedy="use Policy.load or Policy.from_dict"
    )


def encode(word: Path, what: str) -> bytes:
    try:
        encoded = os.fsencode(word)
    except (TypeError, UnicodeError):
        raise PolicyError(
            f"{what} must be text, not this {type(word).__name__}", remedy="pass a str"
        ) from None
    if b"\0" in encoded:
        raise PolicyError(f"{what} holds a NUL character", remedy="pass binary data as input or in a file")
    return encoded


def as_argv(command: Command) -> list[bytes]:
    if isinstance(command, str):
        return [b"/bin/sh", b"-c", encode(command, "the command")]
    argv = [encode(word, "an argument") for word in command] if isinstance(command, Sequence) else []
    if not argv or not argv[0]:
        raise PolicyError("there is no command to run", remedy='pass a list such as ["ls", "-l"], or a str')
    return argv


def as_environment(env: Mapping[str, str]) -> dict[bytes, bytes]:
    if not isinstance(env, Mapping):
        raise PolicyError("env must be a mapping", remedy='write env={"NAME": "value"}')
    encoded = {
        encode(name, "a variable's name"): encode(value, f"variable {name}") for name, value in env.items()
    }
    if any(not name or b"=" in name for name in encoded):
        raise PolicyError("a variable's name is empty or holds =", remedy='write env={"NAME": "value"}')
    return encoded


def as_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or not all(isinstance(t, str) for t in (*labels, *labels.values())):
        raise PolicyError("labels must be strings", remedy='write labels={"task": "42"}')
    return dict(labels)


def as_bytes(content: str | bytes, what: str) -> bytes:
    try:
        if isinstance(content, str):
            return content.encode()
        return content if type(content) is bytes else bytes(memoryview(content))
    except (TypeError, UnicodeError):
        raise PolicyError(f"{what} must be bytes or valid text", remedy="pass a str or bytes") from None


def check_span(offset: int, size: int | None) -> None:
    whole_number(offset, "offset", 0, MAX_OFFSET)
    if size is not None:
        whole_number(size, "size", 0, MAX_READ)


def whole_number(number: int, name: str, least: int, most: int) -> int:
    if type(number) is not int or not least <= number <= most:
        raise PolicyError(f"{name} cannot be {number!r}", f"pass a whole number from {least} to {most}")
    return number
