"""What a checkpoint asks git, in a repository that a workload may have broken."""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.ipc.plan import GitAccess
from fumehood.workspace.checkpoint import pipes
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.snapshot import Tree, same
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import Parser, ParserError

TIMEOUT_SECONDS = 20  # a named pipe that a config file includes holds git up for good
SLOW_SECONDS = 0.25
SEARCH_STEP = 500  # entries, between two looks at whether git has ended
# Waits for git's lines, or gives None if git fails. Call it exactly once, with the tree that git walks.
PendingLines = Callable[[str], list[bytes] | None]


class LocalListing:
    """`git ls-files` as a child of this process, which starts at once. Only for the caller's own commands."""

    def __init__(self, scope: Scope, git_folder: str, top: str, options: Sequence[str], index: str) -> None:
        import subprocess

        from fumehood.workspace.git.command import Git

        git = Git([os.fsdecode(path) for path in (scope.workspace, *scope.roots, *scope.uncovered)])
        self._process = subprocess.Popen(
            git.command(git_folder, top, "ls-files", "-z", *options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=git.env | ({"GIT_INDEX_FILE": index} if index else {}),
        )

    def __call__(self, searching: str) -> list[bytes] | None:
        import subprocess

        with self._process as process:
            try:
                for wait in _waits(searching):
                    with suppress(subprocess.TimeoutExpired):
                        output = process.communicate(timeout=wait)[0]
                        return None if process.returncode else output.split(b"\0")
            finally:
                process.kill()
        return None


def list_files(
    scope: Scope,
    access: GitAccess | None,
    git_folder: str,
    top: str,
    options: Sequence[str],
    *,
    index: str = "",
    own: str = "",
) -> PendingLines:
    """With `access`, git runs in a parser process, where it may also read `index` and `own`."""

    def confined(searching: str) -> list[bytes] | None:
        encode = os.fsencode
        call = calls.ListFiles(encode(git_folder), encode(top), list(map(encode, options)), encode(index))
        with suppress(ParserError), Parser(access, [*filter(None, (index, own))]) as parser:
            return parser.ask(call, _waits(searching))
        return None

    with suppress(OSError, SetupError):
        if not pipes.would_stall_git(git_folder, top):
            return confined if access else LocalListing(scope, git_folder, top, options, index)
    return lambda _: None


def _waits(tree: str) -> Iterator[float]:
    """How long to wait for git each time. In between, this looks for named pipes that git is stuck at."""
    deadline, wait, found = time.monotonic() + TIMEOUT_SECONDS, SLOW_SECONDS, list[str]()
    search = pipes.search(tree) if tree else iter(())
    while time.monotonic() < deadline:
        yield wait
        entries = list(itertools.islice(search, SEARCH_STEP))
        found += filter(None, entries)
        for pipe in found:
            pipes.release(tree, pipe)
        wait = 0.001 if entries else 0.02


def same_index(scope: Scope, path: str, one: Tree, other: Tree, access: GitAccess | None = None) -> bool:
    """Whether the same content is staged. `git status` rewrites the index just to note the files' times."""
    old, new = one.nodes.get(path), other.nodes.get(path)
    if same(old, new) or not (old and new and old.digest and new.digest and old.mode == new.mode):
        return same(old, new)
    folder, indexes = os.path.dirname(path), [one.blobs.path(node.digest) for node in (old, new)]
    listings = [list_files(scope, access, folder, "/", ["--stage", "-v"], index=index) for index in indexes]
    first, second = [listing("") for listing in listings]
    return first is not None and first == second
