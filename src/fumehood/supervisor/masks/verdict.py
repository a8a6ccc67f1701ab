"""What a sandbox may have done to a file in the moment between the host's replacing it and its new mask."""

import stat
from contextlib import suppress
from typing import Literal

from fumehood.supervisor.masks.accesses import PossibleAccess
from fumehood.supervisor.masks.mask import Mask
from fumehood.workspace.files.host import identity, parent
from fumehood.workspace.files.versions import Version
from fumehood.workspace.git import MAX_CONFIG
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import ParserError, ask

MaskVerdict = Literal[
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


def verdict(mask: Mask, access: PossibleAccess) -> MaskVerdict:
    if not any(access):
        return "safe"
    now = mask.later_version() if mask.role == "config" else None
    found = _about_writing(mask, access, now) if mask.base == "write" else "safe"
    if not access.is_read or found not in ("safe", "new"):
        return found
    return "read" if mask.role == "secret" or (mask.role == "config" and _may_hold_secret(now)) else found


def _about_writing(mask: Mask, access: PossibleAccess, now: Version | None) -> MaskVerdict:
    if mask.role == "secret":  # where the name was free, there was no real file to change
        return "written" if access.is_written else "safe"
    if mask.role == "control":
        return "written" if access.is_written else "new" if access.has_unknown_maker else "safe"
    if not (access.is_written or access.has_unknown_maker):
        return "safe"
    if mask.role == "fixed":
        return "open" if mask.mount.is_dir else "written"
    if identity(parent(mask.path)) != mask.folder:  # another repository has taken the place
        return "new"
    before = mask.earlier_version()
    is_safe = before and now and not access.is_still_writable and _is_harmless(before, now)
    return "safe" if is_safe else "written"


def _may_hold_secret(config: Version | None) -> bool:
    with suppress(ParserError):
        return config is None or ask(calls.MayHoldSecret(config.content))
    return True


def _is_harmless(before: Version, now: Version) -> bool:
    """Whether the change is one that a sandbox may make anyway."""
    if stat.S_ISREG(now.mode) and len(now.content) <= MAX_CONFIG and now.mode == before.mode:
        with suppress(ParserError):
            return now == before or ask(calls.IsHarmlessChange(before.content, now.content))
    return False
