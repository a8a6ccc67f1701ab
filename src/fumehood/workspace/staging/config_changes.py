"""A staged git config file is a set of changed keys, so that the host may go on changing the others."""

import os

from fumehood.workspace.files import versions
from fumehood.workspace.git import MAX_CONFIG, gitconfig, gitkeys
from fumehood.workspace.git.gitconfig import Setting
from fumehood.workspace.sensitive.credentials import without_credentials
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import Stage, config_base_path


class ConfigChanges:
    def __init__(self, base: bytes, new: bytes) -> None:
        self.base = gitconfig.parse(base)
        self.keys = gitconfig.differences(self.base, gitconfig.parse(new))

    @classmethod
    def of(cls, stage: Stage, change: Change, digest: str) -> "ConfigChanges | None":
        """None unless the change is to such a file. `digest` is what the staged file must have."""
        if not (change.path.endswith(("config", "config.worktree")) and change.old and change.new):
            return None
        base = versions.read(config_base_path(stage.folder, os.path.join(stage.workspace, change.path)))
        if base is None or change.new.kind != "file" or change.new.size > MAX_CONFIG:
            return None
        try:
            content = stage.read_new(change, MAX_CONFIG, digest)
        except ValueError:
            return None
        return cls(base.content, content)

    def merged(self, theirs: bytes) -> bytes | None:
        """None if the host has given one of the keys another value."""
        now = gitconfig.parse(theirs)
        clashes = gitconfig.differences(self.base, now).keys() & self.keys.keys()
        mine = [setting for key in clashes for setting in self.keys[key]]
        if len(theirs) > MAX_CONFIG or gitconfig.differences((s for s in now if s.key in clashes), mine):
            return None
        return gitconfig.edit(theirs, self.keys)

    def lines(self) -> str:
        """For a reviewer. The old values are shown as a sandbox would see them, and the new ones whole."""

        def line(sign: str, setting: Setting) -> str:
            return f"{sign} {setting.key} = {setting.value!r}\n"

        old, lines = gitconfig.by_key(self.base), []
        for key, settings in self.keys.items():
            hidden = Setting(without_credentials(key), "(hidden)")
            lines += [line("-", *(gitkeys.shown([setting]) or [hidden])) for setting in old.get(key, ())]
            lines += [line("+", setting) for setting in settings]
        return "".join(lines)
