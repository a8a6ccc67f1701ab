"""The private copy of a git config file, which has no credentials, and the keys that go each way."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from fumehood.ipc.plan import Shadow
from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files import versions
from fumehood.workspace.files.tree import closing
from fumehood.workspace.files.versions import Stamp, Version
from fumehood.workspace.git import MAX_CONFIG
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import ask


class ConfigCopy(msgspec.Struct, array_like=True, tag="config"):
    shadow: Shadow
    place: str
    common: bytes = b""  # the settings as both sides last had them
    host: Stamp = ()

    def make(self) -> None:
        shadow = self.shadow
        self.host = versions.stamp(shadow.path)
        if self.host and self.host[::2] == shadow.shown_of:
            self.common = shadow.shown
        else:
            self.common = ask(calls.ShownConfig(text_of(shadow.path), shadow.rewrites))
        versions.create(self.place, Version(0o100644, self.common))

    def make_from(self, text: bytes, base: bytes) -> None:
        """From a staged file. Keys that earlier runs set since `base` show, as they did to those runs."""
        self.common = ask(calls.ShownConfig(base, self.shadow.rewrites))
        if text != base and (edited := ask(calls.WithChanges(base, text, self.common))) is not None:
            self.common = edited
        versions.create(self.place, Version(0o100644, self.common))

    def follow_host(self) -> bool:
        """Takes over the host's changes. Where the run has changed the key too, that stays a change."""
        if (stamp := versions.stamp(self.shadow.path)) == self.host or not stamp:
            return False
        host, write = (
            text_of(self.shadow.path),
            versions.replace if self.shadow.is_writable else versions.overwrite,
        )
        self.common = _edit(
            self.place,
            lambda copy: calls.FollowHost(self.common, copy, host, self.shadow.rewrites),
            lambda text: write(self.place, Version(0o100644, text)),
        )
        self.host = stamp
        return True

    def stamps(self, most: int = 1) -> dict[str, Stamp]:
        return {"": versions.stamp(self.place)}

    def changed_text(self) -> bytes | None:
        """The copy, if the run has changed it."""
        ours = versions.read(self.place)
        if ours is None or ours.content == self.common or not stat.S_ISREG(ours.mode):
            return None
        return text_of(self.place)

    def carry_back(self) -> None:
        """Sets on the host the keys that are allowed there."""
        if (copy := self.changed_text()) is not None and versions.stamp(path := self.shadow.path):
            self.common = _edit(
                path,
                lambda host: calls.CarryBack(self.common, copy, host),
                lambda text: versions.overwrite(path, Version(os.lstat(path).st_mode, text)),
            )


def _edit(
    path: str, call_for: Callable[[bytes], calls.Call[calls.Edit]], write: Callable[[bytes], object]
) -> bytes:
    """Returns the new `common`. Git's lock is taken only to write, as a git that finds it taken fails."""
    edit = ask(call_for(text := text_of(path)))
    if edit.text is not None:
        with locked(path):
            if (now := text_of(path)) != text:
                edit = ask(call_for(now))
            if edit.text is not None:
                write(edit.text)
    return edit.common


def text_of(path: str) -> bytes:
    version = versions.read(path)
    if version and (len(version.content) > MAX_CONFIG or not version.is_whole):
        raise OSError(27, f"a git config file may have {MAX_CONFIG:,} bytes", path)
    return version.content if version and stat.S_ISREG(version.mode) else b""


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Git's own lock. FileExistsError if a git has it."""
    folder, name = os.path.split(path)
    with closing(open_exactly(folder, os.O_DIRECTORY)) as at:
        os.mknod(f"{name}.lock", 0o600, dir_fd=at)
        try:
            yield
        finally:
            os.unlink(f"{name}.lock", dir_fd=at)
