"""What became of a run's staged changes. Each `apply` has a log of its own; a `discard` has none."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from fumehood.evidence.report.digest import LogDigest, mapping, number, sequence
from fumehood.evidence.report.markup import clip
from fumehood.evidence.summary import Summary


class ApplyAttempt(msgspec.Struct):
    id: str
    time: str
    reason: str  # applied, conflict, denied or failed; empty if its log has no seal
    paths: int
    remaining: int | None  # earlier releases do not say
    error: str
    conflicts: list[str]


def attempt(id: str, log: LogDigest) -> ApplyAttempt:
    seal = log.seal
    return ApplyAttempt(
        id,
        clip(log.start.get("time"))[:19].replace("T", " "),
        clip(seal.get("reason")),
        number(log.apply.get("changes")),
        number(seal["remaining"]) if "remaining" in seal else None,
        clip(seal.get("error")),
        list(map(clip, sequence(seal.get("conflicts")))),
    )


def attempts(runs: Iterable[Summary], staged: str) -> list[ApplyAttempt]:
    """The earliest first, given the latest run first."""
    found = []
    for row in runs:
        if row["mode"] == "apply" and mapping(row["labels"]).get("staged") == staged:
            with suppress(OSError), open(row["audit_log"], "rb") as file:
                found.append(attempt(row["id"], LogDigest(file, False)))
    return found[::-1]


def fate(log: LogDigest, tried: list[ApplyAttempt]) -> str:
    """Of changes that are no longer staged."""
    applied = [one for one in tried if one.reason == "applied"]
    paths = sum(one.paths for one in applied)
    if any(
        one.remaining == 0 or (one.remaining is None and paths >= number(log.seal.get("staged")))
        for one in applied
    ):
        return "They were applied."
    if any(one.reason in ("", "failed") for one in tried):
        return "An apply was interrupted, and may have been finished since: check the workspace."
    if log.start.get("keep") in ("failures", "never"):
        return "They are no longer staged. This policy keeps no log of an apply that succeeds."
    return (
        f"Applied: {paths:,}. The rest were discarded."
        if applied
        else "They were discarded, and none was applied."
    )
