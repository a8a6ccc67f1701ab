"""The private copy of a file or folder that the host runs, and how it differs from the host's."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from fumehood.ipc.plan import Shadow
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import within, within_any
from fumehood.workspace.files.tree import READING, closing, remove_tree
from fumehood.workspace.files.versions import Stamp, Version, digest

MAX_ENTRIES = 200_000  # that a run may leave in one copy
# Git's guard script empties a copy and gives it the first time, in nanoseconds, to ask for its removal.
# A later time tells it that the file stays.
REMOVAL_ASKED, REMOVAL_DECLINED = 10**9, 2 * 10**9


class HeldChange(NamedTuple):
    """One change that waits for review."""

    path: str
    new: str | Version | None  # the file that has the new version, or the version; None for a removal
    left: Version | None = None  # if `new` is the path itself: what the host has there meanwhile
    base: bytes | None = None  # of a git config file: what `new` is a change of keys to
    is_contested: bool = False  # the host changed the file too, so `apply` must not replace it


class Baseline(msgspec.Struct, array_like=True):
    """One file, as both sides last had it."""

    digest: str = ""
    host: Stamp = ()
    copy: Stamp = ()
    is_contested: bool = False  # both have changed it since


class FileCopy(msgspec.Struct, array_like=True, tag="files"):
    shadow: Shadow
    place: str
    common: dict[bytes, Baseline] = {}  # by the path from `place`, which is empty for a single file
    is_removed: bool = False  # from the host, and with it the mask
    withheld: list[bytes] = []  # names that have gained a secret: they are neither followed nor carried back

    def make(self) -> None:
        if self.shadow.kind == "folder":
            os.mkdir(self.place)
        for name in os.listdir(self.shadow.path) if self.shadow.has_samples else ():
            if re.fullmatch(self.shadow.left_out, name):
                _copy_sample(f"{self.shadow.path}/{name}", f"{self.place}/{name}")
        for name in self._host_stamps().keys() | {f"/{name}" for name in self.shadow.added}:
            stamp, version = versions.stamp(self.shadow.path + name), versions.read(self.shadow.path + name)
            if name.count("/") > 1:
                os.makedirs(os.path.dirname(self.place + name), exist_ok=True)
            if inside := self._with_added(name, version):
                versions.create(self.place + name, inside)
            if stamp:  # or a tool would take the file for a new one
                os.utime(self.place + name, ns=(stamp[3], stamp[3]), follow_symlinks=False)
            self.common[os.fsencode(name)] = Baseline(
                digest(version), stamp, versions.stamp(self.place + name)
            )

    def follow_host(self) -> bool:
        """Takes over the host's changes to the files that the run has left alone. True if there were any."""
        stamps = self._host_stamps()
        changed = [
            (n, c) for n, c in self._names(stamps) if stamps.get(n, ()) != c.host and not self.is_removed
        ]
        for name, common in changed:
            theirs, ours = versions.read(self.shadow.path + name), self.read(name)
            if not (name or theirs):
                continue  # its mask has gone with it, and comes back with the next version
            if digest(ours) == common.digest != digest(theirs):
                self._write(self.place, name, self._with_added(name, theirs))
                common.copy = versions.stamp(self.place + name)
            elif digest(theirs) != common.digest:
                common.is_contested, common.copy = digest(ours) != digest(theirs), (0,)
            common.digest, common.host = digest(theirs), stamps.get(name, ())
            self.common[os.fsencode(name)] = common
        return bool(changed)

    def withhold(self, name: str, stand_in: bytes | None) -> bool:
        """Shows a stand-in in the place of a file, or nothing of a folder. False if the run has its own."""
        if any(within(changed, name) for changed, _ in self.changes()):
            return False
        self.withheld = list({*self.withheld, os.fsencode(name)})
        if stand_in is not None:
            self._write(self.place, name, Version(0o100444, stand_in))
        elif os.path.isdir(self.place + name):
            remove_tree(self.place + name)
        return True

    def add_lines(self, lines: dict[str, bytes]) -> None:
        """More lines that the folder's files have only inside."""
        for name, text in lines.items():
            version, added = self.read(f"/{name}"), self.shadow.added
            self.shadow = msgspec.structs.replace(
                self.shadow, added=added | {name: added.get(name, b"") + text}
            )
            self._write(self.place, f"/{name}", self._with_added(f"/{name}", version))

    def stamps(self, most: int = MAX_ENTRIES) -> dict[str, Stamp]:
        return self._stamps(self.place, most)

    def changes(self) -> Iterator[tuple[str, Version | None]]:
        """The run's, by name."""
        stamps = self.stamps()
        for name, common in self._names(stamps) if not self.is_removed else ():
            if stamps.get(name, ()) != common.copy and digest(version := self.read(name)) != common.digest:
                yield name, version

    def carry_back(self, allows: Callable[[str, Version | None], bool]) -> None:
        """Puts on the host the changes that it does not run, and those that need no review."""
        stamp = versions.stamp(self.place) if self.shadow.kind == "file" else ()
        self._carry_back(allows)
        if stamp[2:4] == (0, REMOVAL_ASKED) and not self.is_removed and versions.stamp(self.place) == stamp:
            os.utime(self.place, ns=(REMOVAL_DECLINED, REMOVAL_DECLINED), follow_symlinks=False)

    def _carry_back(self, allows: Callable[[str, Version | None], bool]) -> None:
        for name, version in list(self.changes()):
            path, common = self.shadow.path + name, self.common.setdefault(os.fsencode(name), Baseline())
            if (
                common.is_contested
                or versions.stamp(path) != common.host
                or (version and not version.is_whole)
            ):
                continue
            # Git cannot remove a single file's copy. It is emptied instead.
            is_removal = not name and version is not None and not version.content and allows(path, None)
            if is_removal or self.is_harmless(name, version) or allows(path, version):
                self.is_removed = is_removal
                with suppress(OSError):  # then it waits for `apply`
                    versions.replace(path, None) if is_removal else self._write(
                        self.shadow.path, name, version
                    )
                    common.digest, common.host = digest(None if is_removal else version), versions.stamp(path)
                    common.copy = (0,)

    def is_harmless(self, name: str, version: Version | None = None) -> bool:
        is_link = version is not None and version.git_mode == 0o120000
        return bool(name and not is_link and re.fullmatch(self.shadow.harmless, name[1:]))

    def read(self, name: str) -> Version | None:
        version = versions.read(self.place + name)
        if version and (added := self.shadow.added.get(name[1:])):
            content = version.content.replace(added, b"", 1)
            is_on_host = self.common.get(os.fsencode(name), Baseline()).digest
            return version._replace(content=content) if content or is_on_host else None
        return version

    def _with_added(self, name: str, version: Version | None) -> Version | None:
        added = self.shadow.added.get(name[1:])
        if not added or (version and version.git_mode == 0o120000):
            return version
        return Version(version.mode if version else 0o100644, (version.content if version else b"") + added)

    def _write(self, top: str, name: str, version: Version | None) -> None:
        if name:
            versions.replace(top + name, version and version._replace(mode=version.mode & ~0o022))
            folder = os.path.dirname(top + name)
            with suppress(OSError):  # as git does
                while not version and folder != top:
                    os.rmdir(folder)
                    folder = os.path.dirname(folder)
        elif version:
            versions.overwrite(top, version)

    def _host_stamps(self) -> dict[str, Stamp]:
        return self._stamps(self.shadow.path, MAX_ENTRIES)

    def _stamps(self, top: str, most: int) -> dict[str, Stamp]:
        if self.shadow.kind == "file":
            return {"": versions.stamp(top)}
        found = versions.stamps_beneath(top, most, self.shadow.left_out)
        return {path[len(top) :]: stamp for path, stamp in found.items()}

    def _names(self, stamps: dict[str, Stamp]) -> list[tuple[str, Baseline]]:
        known = {os.fsdecode(name): common for name, common in self.common.items()}
        names = [*known.items(), *((name, Baseline()) for name in stamps.keys() - known.keys())]
        withheld = list(map(os.fsdecode, self.withheld))
        return [it for it in names if not within_any(it[0], withheld)] if withheld else names


def _copy_sample(path: str, target: str) -> None:
    with (
        suppress(OSError),
        closing(os.open(path, READING)) as source,
        closing(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755)) as copy,
    ):
        os.sendfile(copy, source, 0, 1 << 20)
