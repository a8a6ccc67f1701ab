"""What a sandbox may have done to a file in the moment between the host's replacing it and its new mask."""

import stat
from typing import Literal

from fumehood.supervisor.masks.accesses import Doubt
from fumehood.supervisor.masks.mask import Mask
from fumehood.workspace.files.host import identity, parent
from fumehood.workspace.files.versions import Version
from fumehood.workspace.git import gitconfig, gitkeys

Verdict = Literal[
    "safe",
    "new",  # it is reviewed when the sandbox ends, as any new file that the host runs
    "read",
    "written",
    "open",  # a folder that may have been written
]
PERHAPS = "another process, perhaps in the sandbox, may have"
WORDS = {
    "read": f"{PERHAPS} read it before it was masked again. If you do not trust this run, change its secrets",
    "written": f"{PERHAPS} written to it before it was masked again. The earlier version is back in place, "
    "and the later one waits for `fumehood apply`",
    "open": "the sandbox ran on before it was masked again, so check what is in it",
}


def verdict(mask: Mask, doubt: Doubt) -> Verdict:
    if not any(doubt):
        return "safe"
    now = mask.later_version() if mask.role == "config" else None
    found = _about_writing(mask, doubt, now) if mask.base == "write" else "safe"
    has_secret = mask.role == "secret" or (mask.role == "config" and (now is None or _withholds(now)))
    return "read" if doubt.is_read and has_secret and found in ("safe", "new") else found


def _about_writing(mask: Mask, doubt: Doubt, now: Version | None) -> Verdict:
    if mask.role == "secret":  # where the name was free, there was no real file to change
        return "written" if doubt.is_written else "safe"
    if mask.role == "control":
        return "written" if doubt.is_written else "new" if doubt.is_anyones else "safe"
    if not (doubt.is_written or doubt.is_anyones):
        return "safe"
    if mask.role == "fixed":
        return "open" if mask.mount.is_dir else "written"
    if identity(parent(mask.path)) != mask.folder:  # another repository has taken the place
        return "new"
    before = mask.earlier_version()
    return "safe" if before and now and not doubt.is_held and _is_harmless(before, now) else "written"


def _withholds(version: Version) -> bool:
    return gitkeys.withholds(version.content, gitconfig.parse(version.content[: gitconfig.MAX_FILE]))


def _is_harmless(before: Version, now: Version) -> bool:
    """Whether the change is one that a sandbox may make anyway, and leaves nothing else for git to read."""
    if not stat.S_ISREG(now.mode) or len(now.content) > gitconfig.MAX_FILE or now.mode != before.mode:
        return False
    old = gitconfig.parse(before.content)
    changes = gitconfig.differences(old, gitconfig.parse(now.content))
    is_allowed = gitkeys.settable(changes, gitkeys.remotes_in(old), is_new=False) == set(changes)
    rendered = gitconfig.render(setting for settings in changes.values() for setting in settings)
    return is_allowed and set(now.content.split(b"\n")) <= {
        *before.content.split(b"\n"),
        *rendered.split(b"\n"),
    }
