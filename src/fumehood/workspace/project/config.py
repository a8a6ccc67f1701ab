"""The private copy of a git config file, which has no credentials, and the keys that go each way."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec

from fumehood.ipc.plan import Shadow
from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files import versions
from fumehood.workspace.files.tree import closing
from fumehood.workspace.files.versions import Stamp, Version
from fumehood.workspace.git import gitconfig, gitkeys
from fumehood.workspace.git.gitconfig import Setting

Changes = Mapping[str, Sequence[Setting]]


class ConfigCopy(msgspec.Struct, array_like=True, tag="config"):
    shadow: Shadow
    place: str
    common: bytes = b""  # the settings as both sides last had them
    host: Stamp = ()

    def make(self) -> None:
        self.host = versions.stamp(self.shadow.path)
        self.common = gitconfig.render(self._shown())
        versions.create(self.place, Version(0o100644, self.common))

    def follow_host(self) -> bool:
        """Takes over the host's changes. Where the run has changed the key too, that stays a change."""
        if (stamp := versions.stamp(self.shadow.path)) == self.host or not stamp:
            return False
        shown = self._shown()
        theirs, ours = gitconfig.differences(gitconfig.parse(self.common), shown), self.changes()
        if changes := {key: settings for key, settings in theirs.items() if key not in ours}:
            with locked(self.place):
                edited = Version(0o100644, gitconfig.edit(text_of(self.place), changes))
                (versions.replace if self.shadow.is_writable else versions.overwrite)(self.place, edited)
        self.common, self.host = gitconfig.render(shown), stamp
        return True

    def stamps(self, most: int = 1) -> dict[str, Stamp]:
        return {"": versions.stamp(self.place)}

    def changes(self) -> Changes:
        """The run's."""
        ours = versions.read(self.place)
        if ours is None or ours.content == self.common or not stat.S_ISREG(ours.mode):
            return {}
        return gitconfig.differences(gitconfig.parse(self.common), gitconfig.parse(text_of(self.place)))

    def carry_back(self) -> None:
        """Sets on the host the keys that are allowed there."""
        if not (changes := self.changes()) or not versions.stamp(self.shadow.path):
            return
        remotes = gitkeys.remotes_in(gitconfig.parse(text_of(self.shadow.path)))
        remotes -= {key[7:].rpartition(".")[0] for key in changes if key.endswith((".url", ".pushurl"))}
        allowed = gitkeys.settable(changes, remotes, is_new=False)
        if passing := {key: settings for key, settings in changes.items() if key in allowed}:
            with locked(self.shadow.path):
                content = gitconfig.edit(text_of(self.shadow.path), passing)
                versions.overwrite(self.shadow.path, Version(os.lstat(self.shadow.path).st_mode, content))
            self.common = gitconfig.edit(self.common, passing)

    def _shown(self) -> list[Setting]:
        return gitkeys.shown(gitconfig.parse(text_of(self.shadow.path)), self.shadow.rewrites)


def text_of(path: str) -> bytes:
    version = versions.read(path)
    if version and (len(version.content) > gitconfig.MAX_FILE or not version.is_whole):
        raise OSError(27, f"a git config file may have {gitconfig.MAX_FILE:,} bytes", path)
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
