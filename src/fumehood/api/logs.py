"""Finds sandboxes and commands by ID or name, and reads them from their audit logs."""

import builtins
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from fumehood.api import naming
from fumehood.api.naming import SEE_LS
from fumehood.errors import FumehoodError
from fumehood.evidence import summary
from fumehood.evidence.reader import first_event, is_newer, is_running, lines, parse, stored_logs
from fumehood.evidence.state import cause, is_id, log_path, state_folder
from fumehood.evidence.summary import Summary
from fumehood.model import Event


class Logs:
    """The part of `Store` that only reads."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = state_folder(home)

    def list(self) -> builtins.list[Summary]:
        """Returns a summary of every sandbox, the newest first."""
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
        """Returns the details of one sandbox with its commands, or of one command."""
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
        """Returns the path of the sandbox's log."""
        return log_path(self.home, self._resolve(id)[0])

    def events(self, id: str) -> builtins.list[Event]:
        """Returns the events of the sandbox's log so far."""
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

    def sandbox_id(self, id: str) -> str:
        """Returns the whole ID of the sandbox that an ID, a prefix, a name or `last` stands for."""
        return self._resolve(id)[0]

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
        if named := naming.to_read(self.home, id):
            return named, None
        if not is_id(id):
            problem = f"{id!r} is not an ID (sb_..., ex_... or `last`), and no sandbox has that name"
            raise FumehoodError(problem, SEE_LS)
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
