"""The times that applied files get. They are the run's own, unless those would mislead a build tool.

The run did not see what the host did meanwhile. So its sources must come out newer than what the host has
built since, and what it built older than the sources that the host has edited since. Git tells which is
which: what it ignores is built.
"""

import time
from collections.abc import Mapping

from fumehood.model import Action
from fumehood.policy.matching import Rulebook
from fumehood.workspace.applying.reconcile import CACHES, Reconciliation
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import walk
from fumehood.workspace.git import gitfolder, ignored
from fumehood.workspace.git.command import Git
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import Stage

STEP = 1000  # nanoseconds between two times that must stay in order


def final_times(found: Reconciliation, with_retimed: bool) -> tuple[dict[str, int], dict[str, int]]:
    """For the updates, and for the host's files to which the run gave only a new time."""
    stage, times = found.stage, {}
    for path, update in found.updates.items():
        if update.time is not None:
            times[path] = update.time
        elif update.new and update.content is None and path in found.listed:
            staged = stage.time_of(Change(path, None, update.new))
            times |= {} if staged is None else {path: staged}
    retimed = _retimed(found) if with_retimed else {}
    if stage.began:
        files = {
            path: times[path] for path, update in found.updates.items() if update.digest and path in times
        }
        shifted = _shifted(found, files | retimed)
        times |= {path: when for path, when in shifted.items() if path in files}
        retimed |= {path: when for path, when in shifted.items() if path in retimed}
    return times, retimed


def _retimed(found: Reconciliation) -> dict[str, int]:
    """A change of time is not put to the rules, so a file that a deny or ask rule covers is left alone."""
    books = [Rulebook(policy.rules) for policy in found.stage.policies] if found.listing.retimed else []
    times = {}
    for path, (before, after) in found.listing.retimed.items():
        now = nofollow.entry(found.top, path)
        is_covered = any(rule.wide for rules in books for rule in rules.covering(Action("file:write", path)))
        if now and now.kind == "file" and now.identity[3] == before and not is_covered:
            times[path] = after
    return times


def _shifted(found: Reconciliation, times: Mapping[str, int]) -> dict[str, int]:
    stage = found.stage
    ours = {
        path: when for path, when in times.items() if when >= stage.began and not gitfolder.is_inside(path)
    }
    theirs = _written_by_the_host(stage, {*found.listed, *found.listing.details}) if ours else {}
    if not theirs:
        return {}
    built = ignored.ignored(Git(stage.untrusted), stage.workspace, [*ours, *theirs])
    last_build = max((when for path, when in theirs.items() if path in built), default=0)
    first_edit = min((when for path, when in theirs.items() if path not in built), default=1 << 63)
    later, floor = {}, last_build
    for when in sorted({when for path, when in ours.items() if path not in built}):
        later[when] = floor = max(when, floor + STEP) if last_build >= min(ours.values()) else when
    return {
        path: min(when, first_edit - STEP) if path in built else later[when] for path, when in ours.items()
    }


def _written_by_the_host(stage: Stage, staged: set[str]) -> dict[str, int]:
    """The files that the host has written since the run began, with their times."""
    found, skip, now = {}, set[str](), time.time_ns()
    with nofollow.folder(stage.workspace) as at, nofollow.reopened(at) as top:
        for one in walk(top, skip, live=True):
            if one.name == ".git" or one.name in CACHES:
                skip.add(one.path)
            elif one.entry.kind == "file" and stage.began <= one.status.st_mtime_ns <= now:
                before = stage.manifest.get(one.path)
                if one.path not in staged and (not before or before.identity[3:4] != one.entry.identity[3:4]):
                    found[one.path] = one.status.st_mtime_ns
    return found
