"""Snapshots, as the caller has them: taking one, going back to one, and removing one."""

from contextlib import suppress

import msgspec

from fumehood.api.handle import Handle
from fumehood.environment.snapshots import records
from fumehood.environment.snapshots.coverage import describe_shared, require_level
from fumehood.environment.snapshots.records import Record
from fumehood.errors import FumehoodError, PolicyError
from fumehood.evidence.state import state_folder
from fumehood.ipc import messages, wire


class Snapshot(msgspec.Struct, frozen=True):
    """A sandbox's files at one moment. Its `id` serves in its place, in any process."""

    id: str
    """It starts with `sn_`."""
    sandbox_id: str
    """Of the sandbox that it was taken from."""
    created: str
    """When, as RFC 3339 in UTC."""
    size: int
    """The bytes that it added to that sandbox's snapshot before it."""
    tainted: bool
    """Whether that sandbox had read from an untrusted service."""
    kept: bool
    """Whether it lasts until it is removed."""
    shared: tuple[str, ...]
    """The host's paths that the sandbox could write, and that it does not hold."""

    def remove(self) -> None:
        """Removes it. Sandboxes and later snapshots that came from it are not affected."""
        records.remove(state_folder(), self.id)


def described(state: str, record: Record) -> Snapshot:
    is_kept = records.is_kept(state, record.id)
    return Snapshot(
        record.id, record.sandbox, record.created, record.size, record.tainted, is_kept, record.shared
    )


def id_of(snapshot: object) -> str:
    if isinstance(snapshot, Snapshot):
        return snapshot.id
    if not isinstance(snapshot, str):
        raise PolicyError(f"a {type(snapshot).__name__} is not a snapshot", "pass a Snapshot, or its ID")
    return snapshot


def listed(state: str) -> list[Snapshot]:
    return [described(state, record) for record in records.listed(state)]


def remove(state: str, snapshot: Snapshot | str) -> str:
    """Frees its space at once, and returns its whole ID."""
    from fumehood.environment import layers

    if not records.remove(state, id := records.resolve(state, id_of(snapshot))):
        records.load(state, id)  # raises
    layers.collect(state)
    return id


def take(handle: Handle, *, keep: bool = False) -> Snapshot:
    taken: messages.SnapshotTaken = handle.link.ask(messages.TakeSnapshot(handle.id, bool(keep)))[0]
    return described(handle.state, records.load(handle.state, taken.id))


def restore(handle: Handle, snapshot: Snapshot | str, *, share: bool = False) -> None:
    require_level(handle.plan.isolation)
    record = records.load(handle.state, id_of(snapshot))
    if not share:
        refuse_shared(handle, "a restore would not take back what was written to")
    put_back(handle, record, at_start=False)


def put_back(handle: Handle, record: Record, *, at_start: bool) -> None:
    _, roots = handle.link.ask(messages.Restore(handle.id, record.id, at_start))
    try:
        if roots:
            from fumehood.environment.snapshots.git_status import refresh

            with suppress(OSError, FumehoodError):  # then git reads every file, once
                refresh(handle.state, record, handle.plan, roots[0], at_start=at_start)
    finally:
        wire.close_all(roots)


def refuse_shared(handle: Handle, problem: str) -> None:
    if shared := describe_shared(handle.plan):
        raise PolicyError(
            f"{problem} {shared}, which no snapshot holds",
            "use the mode staged or ephemeral, with no named home or write grant; or pass share=True",
        )
