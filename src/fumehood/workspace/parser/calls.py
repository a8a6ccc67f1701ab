"""All that a parser process can be asked. No call changes a file, so any call can be repeated.

Paths are bytes, because names need not be UTF-8.
"""

import struct
from typing import Annotated, Generic, NamedTuple, TypeVar

import msgspec

from fumehood.ipc.plan import GitAccess

T = TypeVar("T")
HEADER = struct.Struct("<?I")  # whether the payload is an error's text, and the payload's size
ObjectId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40,64}\Z")]
Rewrites = dict[str, tuple[str, str]]


class Setup(msgspec.Struct, array_like=True):
    """The first message. Without `access`, the process gets no files and cannot start a program."""

    access: GitAccess | None
    extra: tuple[bytes, ...]  # Fumehood's own files for git to read, even within a hidden folder


class Ready(msgspec.Struct, array_like=True):
    """Sent with a pidfd, before the process has read anything that a workload wrote."""

    pid: int
    landlock_refuses: bool
    seccomp_refuses: bool


class Call(msgspec.Struct, Generic[T], array_like=True, tag=True):
    """`T` is the type of the answer."""


# Git's config. `copy` is a sandbox's private copy, and `common` the settings as both sides last had them.


class Edit(NamedTuple):
    common: bytes
    text: bytes | None  # the edited file, or None if it stays as it is


class NewConfig(NamedTuple):
    harmless: bytes  # the settings that may take effect without a review
    with_worktree: bytes  # those, and `core.worktree` if it is set once
    is_plain: bool  # the file is just as git itself would write it


class ShownConfig(Call[bytes]):
    """The host's config as a sandbox sees it."""

    host: bytes
    rewrites: Rewrites


class FollowHost(Call[Edit]):
    """Edits the copy to have the host's changes."""

    common: bytes
    copy: bytes
    host: bytes
    rewrites: Rewrites


class CarryBack(Call[Edit]):
    """Edits the host's file to have those of the run's changes that need no review."""

    common: bytes
    copy: bytes
    host: bytes


class WithChanges(Call[bytes | None]):
    """`base` with all the run's changes, or None if there are none."""

    common: bytes
    copy: bytes
    base: bytes


class JudgeNewConfig(Call[NewConfig]):
    content: bytes
    is_new_repository: bool


class CoreWorktree(Call[bytes | None]):
    configs: list[bytes]


class MayHoldSecret(Call[bool]):
    config: bytes


class IsHarmlessChange(Call[bool]):
    before: bytes
    now: bytes


# Git's other files


class IsLfsHook(Call[bool]):
    content: bytes


class WithoutCommands(Call[bytes]):
    """A rebase's list of steps, with those that run a command commented out."""

    todo: bytes


class IsRefreshedIndex(Call[bool]):
    """Whether `content` differs from the index `name` only in the files' cached status."""

    git_files: dict[bytes, bytes]  # the earlier index, any shared ones and the config, by their names
    name: bytes
    content: bytes


class RefValues(Call[list[ObjectId]]):
    """What the branches in packed-refs, and these loose refs, point to."""

    packed: bytes
    loose: dict[bytes, bytes]


# These run git.


class ReftableTips(Call[list[ObjectId]]):
    git_dir: bytes


class Ancestors(Call[list[ObjectId]]):
    """The tips and the latest commits behind them, as far as their hashes are right."""

    git_dir: bytes
    tips: list[str]


class HasVersion(Call[bool]):
    """Whether one of the `Ancestors` has this blob at this path."""

    git_dir: bytes
    tips: list[str]
    name: bytes
    blob: tuple[int, str]


class IsOnSomeBranches(Call[bool]):
    """Whether some of the tips have the path, and some do not."""

    git_dir: bytes
    tips: list[str]
    name: bytes


class CommittedControls(Call[list[tuple[bytes, int, ObjectId]]]):
    """The path, mode and blob of each file that the host runs, in the commits behind `new` but not `old`."""

    git_dir: bytes
    new: list[str]
    old: list[str]
    top: bytes
    named: list[bytes]  # more paths that the host runs


class TrackedFiles(Call[dict[bytes, tuple[int, ObjectId, int, int]]]):
    """The index's entries, as `Tracked` has them, by their paths from `top`."""

    git_dir: bytes
    top: bytes
    paths: list[bytes] | None


class ListFiles(Call[list[bytes]]):
    """The lines of `git ls-files`."""

    git_dir: bytes
    top: bytes
    options: list[bytes]
    index: bytes  # or empty for the repository's own
