"""What a run changed, in brief, whether it was staged or had a checkpoint."""

from collections import Counter
from typing import NamedTuple

from fumehood.api import undo
from fumehood.evidence.state import has_stage
from fumehood.workspace.applying.diff import printable
from fumehood.workspace.checkpoint import record
from fumehood.workspace.files.wording import first_few
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.stage import Stage


class Changed(NamedTuple):
    """Counts files and symlinks, without git's own and those that it ignores."""

    is_staged: bool
    counts: dict[str, int]  # by "added", "modified" and "deleted"
    paths: list[str]
    has_git_changes: bool
    held: list[str]  # files that the host runs, whose changes wait for `apply`

    def line(self, most: int = 3) -> str:
        """Safe for a terminal."""
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        words = [f"{counts} ({first_few(self.paths, most)})"] * bool(self.paths)
        words += ["changes in git's own files"] * self.has_git_changes
        return printable(", and ".join(words) or "no changes")


def changed(state: str, sandbox_id: str) -> Changed | None:
    """None if the run has neither a checkpoint nor a stage, as when a staged run changed nothing."""
    has_checkpoint = record.load(state, sandbox_id) is not None
    if not (has_checkpoint or has_stage(state, sandbox_id)):
        return None
    rows = undo.diff(state, sandbox_id, lambda _: None)["changes"]
    rows = [row for row in rows if any(row[side] and row[side]["kind"] != "dir" for side in ("old", "new"))]
    is_staged = not has_checkpoint and Stage(state, sandbox_id).purpose == "staged"
    held = [row["path"] for row in rows if row.get("held", not is_staged)]
    rows = [row for row in rows if not (row.get("held", not is_staged) or row["ignored"])]
    files = [row for row in rows if not (row.get("git") or gitfolder.is_inside(row["path"]))]
    counts = dict(sorted(Counter(row["status"] for row in files).items()))
    return Changed(is_staged, counts, sorted(row["path"] for row in files), len(files) < len(rows), held)
