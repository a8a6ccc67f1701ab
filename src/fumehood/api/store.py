"""The sandboxes of this user on this machine, running and finished, as their audit logs tell of them."""

import builtins
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence import retention, summary
from fumehood.evidence.reader import first_event, is_newer, is_running, lines, parse, stored_logs
from fumehood.evidence.state import cause, checkpoints_folder, log_path, remove, request_cancel, state_folder
from fumehood.evidence.summary import Summary
from fumehood.model import Event

if TYPE_CHECKING:
    from fumehood.api.parameters import Path
    from fumehood.authority.pending import Request
    from fumehood.authority.responder import OnAsk
    from fumehood.workspace.staging.selection import Paths

SEE_LS = "`fumehood ls` lists the sandboxes whose logs are kept"


class Store:
    """An ID is a sandbox's (`sb_`) or a command's (`ex_`), a unique prefix of one, or `last`."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = state_folder(home)

    def list(self) -> builtins.list[Summary]:
        """Every sandbox, the latest to start first."""
        found = []
        for sandbox_id in self._logs():
            row = summary.blank(sandbox_id, log_path(self.home, sandbox_id))
            try:
                with open(row["audit_log"], "rb") as file:
                    row.update(summary.glance(file))
            except FileNotFoundError:
                continue  # it ended, and was not to be kept
            except OSError as error:
                row["reason"] = cause(error)
            found.append(row)
        return sorted(found, key=lambda row: row["started"] or "", reverse=True)

    def show(self, id: str) -> Summary:
        """One sandbox with its commands, or one command."""
        sandbox_id, execution_id = self._resolve(id)
        with self._open(sandbox_id) as file:
            row = summary.blank(sandbox_id, file.name) | summary.glance(file)
            running = row["status"] == "running"
            if execution_id is None:
                return row | summary.details(file, running) | row  # the summary's fields come first, and win
            file.seek(0)
            events = summary.command_events(file, execution_id)
            command = summary.commands(events, "running" if running else "lost")[0]
            return {"id": execution_id, "sandbox_id": sandbox_id, **command, "audit_log": file.name}

    def audit_log(self, id: str) -> str:
        """The path of the sandbox's log."""
        return log_path(self.home, self._resolve(id)[0])

    def events(self, id: str) -> builtins.list[Event]:
        """The sandbox's events so far."""
        found = []
        with self._open(self._resolve(id)[0]) as file:
            running = is_running(file)
            for number, line in enumerate(lines(file), 1):
                if event := parse(line):
                    found.append(event)
                elif running and not line.endswith(b"\n"):
                    break  # being written just now
                else:
                    raise FumehoodError(
                        f"line {number} of {file.name} is damaged", "`fumehood audit` prints what is there"
                    )
        return found

    def attest(self, id: str) -> dict[str, Any]:
        """How the sandbox was confined: an in-toto statement in a DSSE envelope, signed by this machine."""
        from fumehood.evidence import attestation

        return attestation.attest(self.home, self._resolve(id)[0])

    def cancel(self, id: str, *, timeout: float = 30) -> Summary:
        """Ends a sandbox or one command, and waits until it has ended. If it already has, does nothing."""
        sandbox_id, execution_id = self._resolve(id)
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
        """Removes logs by their own `keep`, or all that ended longer ago than `older_than`. Gives the IDs."""
        if older_than is not None:
            from fumehood.policy.units import parse_duration

            older_than = parse_duration(older_than, least=0)
        try:
            return retention.prune(self.home, older_than)
        finally:
            if os.path.exists(checkpoints_folder(self.home)):
                from fumehood.workspace.checkpoint import space

                space.sweep(self.home)

    def diff(self, id: str, *, ignored: bool = False) -> dict[str, Any]:
        """What a run changed, or has staged: the `patch`, `changes` and `summary`.

        With `ignored`, files that git ignores are shown like the rest.
        """
        from fumehood.api import undo

        return undo.diff(self.home, id, ignored=ignored)

    def undo(
        self,
        id: str,
        paths: "Path | Sequence[Path]" = (),
        *,
        confirm: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """Takes back what a run changed, or only at `paths`, or raises and changes nothing.

        `confirm` is shown the result beforehand, and can decline by returning a false value.
        """
        from fumehood.api import undo

        return undo.undo(self.home, id, paths, confirm)

    def apply(self, id: str, on_ask: "OnAsk | None" = None, paths: "Paths | None" = None) -> dict[str, Any]:
        """Applies every staged change, or those at `paths`, or raises and applies none."""
        from fumehood.api import staged

        return staged.apply(self.home, id, on_ask, paths=paths)

    def discard(self, id: str) -> dict[str, Any]:
        """Removes the staged changes. Files that were `held` are named, and `moved_to` a folder."""
        from fumehood.api import staged

        return staged.discard(self.home, id)

    def approvals(self) -> "builtins.list[Request]":
        """The calls that wait for an answer, the oldest first."""
        from fumehood.authority import pending

        return pending.waiting(self.home)

    def approve(self, id: str, reason: str = "") -> "Request":
        """Lets one waiting call go ahead, and gives it. Raises if another answer came first."""
        return self._answer(id, True, reason)

    def deny(self, id: str, reason: str = "") -> "Request":
        """Refuses one waiting call, and gives it. Raises if another answer came first."""
        return self._answer(id, False, reason)

    def _answer(self, id: str, approved: bool, reason: str) -> "Request":
        from fumehood.authority import pending

        return pending.give(self.home, id, pending.Answer(approved, pending.this_user(), reason))

    def _logs(self) -> dict[str, os.stat_result]:
        """An empty log is a sandbox that is still being set up."""
        return {name: found for name, found in stored_logs(self.home).items() if found.st_size}

    @contextmanager
    def _open(self, sandbox_id: str) -> Iterator[BinaryIO]:
        try:
            with open(log_path(self.home, sandbox_id), "rb") as file:
                yield file
        except OSError as error:
            raise FumehoodError(f"cannot read the log of {sandbox_id}: {cause(error)}", SEE_LS) from None

    def _resolve(self, id: str) -> tuple[str, str | None]:
        """The sandbox's ID, and the command's if one was named."""
        sandbox_id, execution_id = self._find(id)
        with suppress(OSError), open(log_path(self.home, sandbox_id), "rb") as file:  # its reader says why
            if is_newer(first_event(file)):
                raise FumehoodError(f"the log {file.name} is from a newer Fumehood", "upgrade Fumehood")
        return sandbox_id, execution_id

    def _find(self, id: str) -> tuple[str, str | None]:
        if id == "last":
            return self._last(), None
        if not (id.isascii() and id.isidentifier() and id.startswith(("sb_", "ex_"))):
            raise FumehoodError(f"{id!r} is not an ID: one starts with sb_ or ex_, or is `last`", SEE_LS)
        if id.startswith("ex_"):
            owners = self._find_commands(id)
        elif os.path.isfile(path := log_path(self.home, id)) and os.path.getsize(path):
            return id, None
        else:
            owners = {name: name for name in self._logs() if name.startswith(id)}
        if not owners:
            raise FumehoodError(f"no sandbox or command matches {id}", SEE_LS)
        if len(owners) > 1:
            some = ", ".join(sorted(owners)[:3]) + (", ..." if len(owners) > 3 else "")
            raise FumehoodError(f"{id} is ambiguous: it matches {some}", "give more of the ID")
        ((found, sandbox_id),) = owners.items()
        return sandbox_id, None if found == sandbox_id else found

    def _find_commands(self, prefix: str) -> dict[str, str]:
        owners = {}
        for sandbox_id in self._logs():
            with suppress(FumehoodError), self._open(sandbox_id) as file:
                for event in summary.command_events(file, prefix):
                    if event["id"] == prefix:
                        return {prefix: sandbox_id}
                    owners[event["id"]] = sandbox_id
            if len(owners) > 1:
                break
        return owners

    def _last(self) -> str:
        latest = ("", "")
        for sandbox_id, found in self._logs().items():
            # A log is written after it starts, so older files cannot win. The slack is for coarse file times.
            if time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(found.st_mtime + 3)) < latest[0]:
                break
            with suppress(FumehoodError), self._open(sandbox_id) as file:
                latest = max(latest, ((first_event(file) or {}).get("time", ""), sandbox_id))
        if not latest[1]:
            raise FumehoodError(f"no sandbox has a log in {self.home}", "start one: fumehood run -- true")
        return latest[1]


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
