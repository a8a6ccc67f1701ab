"""What one check concludes about a process, or why it cannot."""

import re
from typing import Any, NamedTuple

CONFINED, PARTIAL, EXPOSED, ABSENT, UNKNOWN = "confined", "partial", "exposed", "absent", "unknown"
MAX_LISTED = 8  # in a sentence; the facts hold them all


class CannotTell(Exception):
    """One axis is unknown, for this reason."""


class Finding(NamedTuple):
    verdict: str
    sentence: str
    facts: dict[str, Any]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(name[:120] for name in names[:MAX_LISTED]) + more


def why_not(error: Exception) -> str:
    if isinstance(error, OSError):
        path = re.sub(r"^/proc/self/fd/\d+/", "", str(error.filename or "it"))
        hint = "; inspect as its owner or as root" if isinstance(error, PermissionError) else ""
        return f"Cannot read {path} ({error.strerror}){hint}."
    return (
        f"Cannot tell: {error if isinstance(error, CannotTell) else 'the kernel used an unfamiliar format'}."
    )
