"""The sandboxes of this user on this machine, running and finished: reading, ending and undoing them."""

import builtins
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from fumehood.api import images
from fumehood.api.logs import Logs
from fumehood.api.naming import to_reach
from fumehood.errors import SetupError
from fumehood.evidence import retention
from fumehood.evidence.reader import is_running, lines, parse
from fumehood.evidence.state import checkpoints_folder, remove, request_cancel
from fumehood.evidence.summary import Summary

if TYPE_CHECKING:
    from fumehood.api.parameters import Path
    from fumehood.api.snapshots import Snapshot
    from fumehood.authority.pending import WaitingCall
    from fumehood.authority.responder import OnAsk
    from fumehood.environment.images.upkeep import StoredImage
    from fumehood.workspace.staging.selection import Paths


class Store(Logs):
    """Your running and finished sandboxes on this machine, with their logs, changes and approvals.

    An ID is a sandbox's (`sb_`) or a command's (`ex_`), a unique prefix of one, or `last`.
    A name means the current folder's project first; `undo`, `apply` and `discard` accept no other's.
    """

    def show(self, id: str) -> Summary:
        """Returns the details of one sandbox with its commands, or of one command."""
        found = super().show(id)
        if found.get("mode") == "staged":
            from fumehood.workspace.staging.lineage import successor

            if later := successor(self.home, found["id"]):
                found |= {"staged": False, "continued_by": later}
        return found

    def attest(self, id: str) -> dict[str, Any]:
        """Returns how the sandbox was confined, as a signed in-toto statement in a DSSE envelope."""
        from fumehood.evidence import attestation

        return attestation.attest(self.home, self._resolve(id)[0])

    def cancel(self, id: str, *, timeout: float = 30) -> Summary:
        """Ends a sandbox or one command, and waits until it has ended. If it already has, does nothing."""
        sandbox_id, execution_id = self._resolve(to_reach(self.home, id))
        target, deadline, asked = execution_id or sandbox_id, time.monotonic() + timeout, False
        with self._open(sandbox_id) as file:
            while is_running(file) and not (execution_id and _has_finished(file, execution_id)):
                if not asked:
                    request_cancel(self.home, sandbox_id, execution_id)
                    asked = True
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"{target} is still running {timeout:g} s after it was asked to end",
                        "the request stands; resume or end the program that started the sandbox",
                    )
                time.sleep(0.02)
        remove(f"{self.home}/mail/{target}")  # still there if it ended by itself
        return {"id": target, "sandbox_id": sandbox_id, "was_running": asked}

    def prune(self, older_than: float | str | None = None) -> builtins.list[str]:
        """Removes the logs that are past their `keep`, or past `older_than`, and returns their IDs.

        It also does what `prune_images` does.
        """
        older_than = _seconds(older_than)
        try:
            return retention.prune(self.home, older_than)
        finally:
            if os.path.exists(checkpoints_folder(self.home)):
                from fumehood.workspace.checkpoint import space

                space.remove_unused(self.home)
            images.prune(self.home, older_than)
            if os.path.exists(f"{self.home}/families"):
                from fumehood.authority import families
                from fumehood.environment.snapshots import records

                families.prune(self.home, lambda: {record.family for record in records.listed(self.home)})

    def images(self) -> "builtins.list[StoredImage]":
        """Returns each image's `name`, `digest`, `platform`, `size`, `pulled` and last `used`."""
        from fumehood.environment.images import upkeep

        return upkeep.listed(self.home)

    def pull_image(
        self, image: str, *, on_progress: Callable[[str, bool], object] | None = None
    ) -> "StoredImage":
        """Fetches an image, or refreshes its tag. `on_progress` gets a line, and whether it is the last."""
        return images.pull(self.home, image, on_progress)

    def remove_image(self, image: str) -> "builtins.list[StoredImage]":
        """Removes an image, by name or digest, with its cached set-up. Running sandboxes go on."""
        return images.remove(self.home, image)

    def prune_images(self, older_than: float | str | None = None) -> builtins.list[str]:
        """Removes images and set-up unused for 30 days, or for `older_than`. Returns the images' names."""
        return images.prune(self.home, _seconds(older_than))

    def diff(self, id: str, *, ignored: bool = False) -> dict[str, Any]:
        """Returns what a run changed or staged: the `patch` (bytes), `changes` and `summary`.

        With `ignored`, files that git ignores are shown like the rest. Of a sandbox that is still
        `running`, it returns the changes so far.
        """
        from fumehood.api import undo

        return undo.diff(self.home, id, ignored=ignored)

    def undo(
        self,
        id: str,
        paths: "Path | Sequence[Path]" = (),
        *,
        confirm: Callable[[dict[str, Any]], object] | None = None,
        shared: Literal["keep", "undo"] | None = None,
    ) -> dict[str, Any]:
        """Takes back all that a run changed, or only `paths`. If it raises, nothing has changed.

        `confirm` is shown the result beforehand, and can decline by returning a false value. The result's
        `lost` names what the run is known to have changed or deleted, and the checkpoint had left out.
        What changed while another run could write there too is refused, unless `shared` says what to do.
        """
        from fumehood.api import undo

        return undo.undo(self.home, id, paths, confirm, shared=shared)

    def apply(self, id: str, on_ask: "OnAsk | None" = None, paths: "Paths | None" = None) -> dict[str, Any]:
        """Applies all staged changes, or those at `paths`. If it raises, none was applied."""
        from fumehood.api import staged

        return staged.apply(self.home, id, on_ask, paths=paths)

    def discard(self, id: str) -> dict[str, Any]:
        """Removes the staged changes. Files that were `held` are named, and `moved_to` a folder."""
        from fumehood.api import staged

        return staged.discard(self.home, id)

    def snapshots(self) -> "builtins.list[Snapshot]":
        """Returns the snapshots, the oldest first."""
        from fumehood.api import snapshots

        return snapshots.listed(self.home)

    def remove_snapshot(self, snapshot: "Snapshot | str") -> None:
        """Removes a snapshot, and frees the space that nothing else needs."""
        from fumehood.api import snapshots

        snapshots.remove(self.home, snapshot)

    def approvals(self) -> "builtins.list[WaitingCall]":
        """Returns the calls that wait for an answer, the oldest first."""
        from fumehood.authority import pending

        return pending.waiting(self.home)

    def approve(self, id: str, reason: str = "", *, for_run: bool = False) -> "WaitingCall":
        """Lets a waiting call go ahead, or with `for_run` all in its `scope`. Raises if it is too late."""
        return self._answer(id, True, reason, for_run)

    def deny(self, id: str, reason: str = "", *, for_run: bool = False) -> "WaitingCall":
        """Refuses a waiting call, or with `for_run` all in its `scope`. Raises if it is too late."""
        return self._answer(id, False, reason, for_run)

    def _answer(self, id: str, approved: bool, reason: str, for_run: bool) -> "WaitingCall":
        from fumehood.authority import pending

        return pending.give(
            self.home, id, pending.Answer(approved, pending.this_user(), reason, "python", for_run)
        )


def _seconds(duration: float | str | None) -> float | None:
    from fumehood.policy.units import parse_duration

    return None if duration is None else parse_duration(duration, least=0)


def _has_finished(file: BinaryIO, execution_id: str) -> bool:
    """Reads on from where the last call stopped, leaving a half-written line for the next."""
    needle = execution_id.encode()
    for line in lines(file):
        if not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)
            break
        event = parse(line) if needle in line else None
        if event and event["type"] == "exec.finish" and event.get("id") == execution_id:
            return True
    return False
