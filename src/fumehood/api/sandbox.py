"""The Python API: `run` for one command, `Sandbox` for many."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from fumehood.api import client
from fumehood.api.files import Files
from fumehood.api.handle import STOP_SECONDS, Handle, Wiring
from fumehood.api.launching import launch
from fumehood.api.options import RunOptions, takes_run_options
from fumehood.api.parameters import Command, Duration, Path, as_policy
from fumehood.api.process import Process, wait_or_kill
from fumehood.api.starting import LaunchSpec
from fumehood.api.widening import widen
from fumehood.errors import PolicyError
from fumehood.model import Event, Result
from fumehood.policy import Policy
from fumehood.policy.units import parse_duration

if TYPE_CHECKING:
    from fumehood.api.snapshots import Snapshot
    from fumehood.authority.responder import OnAsk


class Sandbox(Files):
    """A confined place to run commands. Its files and background processes last until it is closed.

    `labels` go into the audit log, `events` is a file that gets a copy of it, and `on_ask` answers approvals.
    With `continues`, the ID or name of a staged run, it starts from that run's changes and takes them over.
    With a `name`, other processes can attach to it, and it can be detached.
    With a `snapshot`, or its ID, it starts with that snapshot's files.
    With `rebuild`, the set-up steps run again, though they are cached.
    """

    def __init__(
        self,
        policy: Policy | Path | None = None,
        workspace: Path | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        events: Path | None = None,
        on_ask: "OnAsk | None" = None,
        name: str | None = None,
        continues: str | None = None,
        snapshot: "Snapshot | str | None" = None,
        rebuild: bool = False,
    ) -> None:
        if name is None:
            client.link()  # the supervisor starts while the policy loads
        self._adopt(
            launch(
                LaunchSpec(
                    as_policy(policy),
                    workspace,
                    labels,
                    events,
                    on_ask,
                    continues=continues,
                    snapshot=snapshot,
                    name=name,
                    rebuilds=rebuild,
                    is_detachable=name is not None,
                )
            )
        )

    @classmethod
    def attach(cls, name_or_id: str) -> Self:
        """Joins a running sandbox that has a name, or that `fumehood start` began.

        `close`, `with` and this program's exit leave it running. `stop` ends it.
        """
        from fumehood.api.attaching import attach

        return cls.from_handle(attach(name_or_id))

    @classmethod
    def from_handle(cls, handle: Handle) -> Self:
        """For Fumehood's own front ends, which launch with more options than `Sandbox` takes."""
        box = cls.__new__(cls)
        box._adopt(handle)
        return box

    def _adopt(self, handle: Handle) -> None:
        self.handle, self.id = handle, handle.id
        self.name = handle.name
        """Its name, or None."""
        self.workspace = handle.workspace
        """Where commands start, as a path inside."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        if error is not None:
            self.handle.close(at_once=True)
        self.close()  # which a subclass may extend

    def close(self) -> None:
        """Ends the sandbox. Returns when every process is gone and the log is sealed.

        A sandbox that is attached or detached is left running.
        """
        self.handle.close()

    def detach(self) -> None:
        """Lets a sandbox that has a name outlive this program, with its running commands.

        This object stays usable, as an attached one. `on_ask` is no longer called.
        """
        self.handle.detach()

    def stop(self, timeout: Duration = STOP_SECONDS) -> None:
        """Ends the sandbox, even an attached one: SIGTERM to every process, and SIGKILL after `timeout`."""
        self.handle.stop(parse_duration(timeout, least=0))

    @takes_run_options
    def run(self, command: Command, **options: Unpack[RunOptions]) -> Result:
        """Runs a command to its end. A str goes to a shell; a list is argv."""
        return wait_or_kill(self.handle.execute(command, options))

    @takes_run_options
    def start(
        self,
        command: Command,
        *,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        capture: bool = True,
        merge_stderr: bool = False,
        last: bool = False,
        **options: Unpack[RunOptions],
    ) -> Process:
        """Starts a command, and returns its `Process` at once.

        `stdin` opens `Process.stdin`. `terminal` is the rows and columns of a private terminal to run on.
        Without `capture`, output is only streamed: all of it, at the reader's pace. With `last`, the
        sandbox ends when this command does.
        """
        if options.get("input") is not None and (stdin or terminal):
            raise PolicyError("input cannot go with stdin or terminal", remedy="write to Process.stdin")
        wiring = Wiring(window=terminal, capture=capture, merge_stderr=merge_stderr, last=last, confirm=True)
        if not stdin or terminal:
            return self.handle.execute(command, options, **wiring)
        with client.opening("another command"):
            theirs, ours = os.pipe()
        writer = open(ours, "wb", buffering=0)  # noqa: SIM115
        try:
            process = self.handle.execute(command, options, stdin=theirs, **wiring)
        except BaseException:
            writer.close()
            raise
        finally:
            os.close(theirs)
        process.stdin = writer
        return process

    def snapshot(self, *, keep: bool = False) -> "Snapshot":
        """Saves its files, while its processes are paused. Unless kept, an unused snapshot expires."""
        from fumehood.api import snapshots

        return snapshots.take(self.handle, keep=keep)

    def restore(self, snapshot: "Snapshot | str", *, share: bool = False) -> None:
        """Ends its processes, and puts its files back as the snapshot has them.

        If it can write to folders of the host's, which no snapshot holds, that takes `share`.
        """
        from fumehood.api import snapshots

        snapshots.restore(self.handle, snapshot, share=share)

    def fork(self, *, share: bool = False, name: str | None = None) -> "Sandbox":
        """Starts another sandbox with the same policy and files, but no processes and no published ports.

        If both could write to folders of the host's, that takes `share`.
        """
        from fumehood.api.forking import fork

        return Sandbox.from_handle(fork(self.handle, share=share, name=name))

    def attest(self) -> dict[str, Any]:
        """Returns the confinement that was read back from the kernel before the first command."""
        return self.handle.attest()

    def allow(self, *hosts: str) -> list[str]:
        """Adds entries to `network.allow` at once, or after an error none. Returns warnings."""
        return widen(self.handle, hosts=hosts)

    def publish(self, *ports: int) -> None:
        """Opens ports of the sandbox on the host's loopback at once, or after an error none."""
        widen(self.handle, ports=ports)

    def update_rules(self, policy: Policy | Path) -> None:
        """Replaces the rules, `allow` and `unlisted` in one step, and closes what they no longer allow.

        Give the services that the rules name again. Other keys must be left out or unchanged. After an
        error, the old rules stay.
        """
        try:
            newer = as_policy(policy)
        except PolicyError as error:
            if not self.handle.policy.services:
                raise
            remedy = f"{error.remedy}. update_rules needs the sandbox's services in the new policy too"
            raise PolicyError(error.message, remedy) from None
        self.handle.update_rules(newer)

    def events(self) -> list[Event]:
        """Returns the events of the audit log so far."""
        return self.handle.events()


@takes_run_options
def run(
    command: Command,
    policy: Policy | Path | None = None,
    workspace: Path | None = None,
    *,
    on_ask: "OnAsk | None" = None,
    continues: str | None = None,
    snapshot: "Snapshot | str | None" = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Runs one command in a fresh sandbox, which is gone when this returns."""
    with Sandbox(policy, workspace, on_ask=on_ask, continues=continues, snapshot=snapshot).handle as handle:
        return handle.close_after(handle.execute(command, options, last=True).wait())
