"""What a repository's branches hold. A run can forge an object's file, so each one's hash is checked."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fumehood.workspace.git.command import Git
from fumehood.workspace.git.tracked import object_id

MAX_COMMITS = 500  # behind the branches' tips; an older version of a file needs a review
MAX_NEW_COMMITS = 5000  # that are read at the end of a run
TIP = rb"[0-9a-f]{40,64}\s*"
Blob = tuple[int, str]  # mode and ID


def reftable_tips(git: Git, common_dir: str) -> list[str]:
    listed = git.run(common_dir, None, "for-each-ref", "--format=%(objectname)", "refs/heads")
    return sorted(set(listed.decode().split()))


def ref_values(packed: bytes, loose: Mapping[bytes, bytes]) -> list[str]:
    """What the branches in packed-refs and the loose refs point to. A loose ref overrides a packed one."""
    values = {name: tip for tip, name in _packed_branches(packed)}
    values |= {name: content.strip() for name, content in loose.items() if re.fullmatch(TIP, content)}
    return sorted({value.decode() for value in values.values()})


def _packed_branches(text: bytes) -> list[tuple[bytes, bytes]]:
    first, last = text.find(b" refs/heads/"), text.rfind(b" refs/heads/")  # most lines are tags and remotes
    part = text[text.rfind(b"\n", 0, first) + 1 : last + 4096] if first >= 0 else b""
    return re.findall(rb"(?m)^([0-9a-f]{40,64}) (refs/heads/.*)$", part)


def committed(
    git: Git, common_dir: str, new: Iterable[str], old: Sequence[str], counts: Callable[[str], object]
) -> Iterator[tuple[str, Blob]]:
    """Each file that `counts`, of those that the commits behind `new`, and not `old`, add or change."""
    old = _present(git, common_dir, old) if old else ()
    wanted = _lines([*new, *(f"^{tip}" for tip in old)])
    commits = git.run(common_dir, None, "rev-list", "--stdin", f"--max-count={MAX_NEW_COMMITS}", input=wanted)
    if commits.count(b"\n") >= MAX_NEW_COMMITS:
        raise OverflowError(f"there are more than {MAX_NEW_COMMITS:,} new commits")
    options = ("--stdin", "-r", "-c", "--raw", "--root", "--no-renames", "--no-commit-id", "-z")
    fields = os.fsdecode(git.run(common_dir, None, "diff-tree", *options, input=commits)).split("\0")
    for change, path in zip(fields[::2], fields[1::2], strict=False):
        if counts(path):
            words = change.split()  # the modes, the IDs and a status; the result's are the last
            if mode := int(words[len(words) // 2 - 1], 8):
                yield path, (mode, words[-2])


def _lines(words: Iterable[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def _present(git: Git, common_dir: str, ids: Iterable[str]) -> list[str]:
    found = git.run(common_dir, None, "cat-file", "--batch-check", input=_lines(ids))
    return re.findall(r"(?m)^(\w+) commit ", found.decode())


class History:
    def __init__(self, git: Git, common_dir: str, tips: list[str]) -> None:
        self._git, self._common_dir, self.tips = git, common_dir, tips
        self._objects: dict[str, bytes] = {}
        self._trees: dict[str, dict[bytes, Blob]] = {}
        self.commits: dict[str, str] = {}  # each one's tree
        options = ("--stdin", "--ignore-missing", f"--max-count={MAX_COMMITS}")
        listed = git.run(common_dir, None, "rev-list", *options, input=_lines(tips))
        self._load([*tips, *listed.decode().split()])
        todo = list(tips)
        for commit in todo:
            head = re.match(rb"tree (\w+)\n((?:parent \w+\n)*)", self._objects.get(commit, b""))
            if head and commit not in self.commits:
                self.commits[commit] = head[1].decode()
                todo += head[2].decode().split()[1::2]

    def versions(self, path: str, commits: Iterable[str]) -> set[Blob | None]:
        """What these commits have at the path. None stands for nothing."""
        found: set[Blob | None] = {(0o40000, self.commits[c]) for c in commits if c in self.commits}
        for name in os.fsencode(path).split(b"/"):
            trees = [entry[1] for entry in found if entry and entry[0] == 0o40000]
            self._load(trees)
            found = found & {None} | {self._tree(tree).get(name) for tree in trees if self._objects[tree]}
        return found

    def _tree(self, tree: str) -> dict[bytes, Blob]:
        if tree not in self._trees:
            entries = re.findall(rb"(?s)([0-7]+) ([^\0]+)\0(.{%d})" % (len(tree) // 2), self._objects[tree])
            self._trees[tree] = {name: (int(mode, 8), raw.hex()) for mode, name, raw in entries}
        return self._trees[tree]

    def _load(self, ids: Iterable[str]) -> None:
        if not (wanted := [name for name in dict.fromkeys(ids) if name not in self._objects]):
            return
        output = self._git.run(self._common_dir, None, "cat-file", "--batch", input=_lines(wanted))
        at = 0
        for name in wanted:
            end = output.index(b"\n", at)
            header, at, content = output[at:end].decode().split(), end + 1, b""
            if len(header) == 3:
                content, at = output[at : at + int(header[2])], at + int(header[2]) + 1
            self._objects[name] = content if object_id(header[1], content, len(name)) == name else b""
