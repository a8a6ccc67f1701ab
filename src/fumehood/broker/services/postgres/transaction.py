"""Comes between a session's statements and their commit, so that nothing commits unchecked.

A server finishes a statement whether or not its client is still there, and then commits if it was told to.
So whatever commits is sent only after the answer to the last write: if the gateway dies, it is never sent.
"""

import re
from collections.abc import Callable

from fumehood.broker.services.postgres.channel import Channel
from fumehood.broker.services.postgres.effects import Effects
from fumehood.broker.services.postgres.guards import CALL
from fumehood.broker.services.postgres.statements import Failure, Statement
from fumehood.model import Action
from fumehood.protocols.postgres import wire

READS_OR_WRITES_ROWS = ("query", "execute", "cursor", "copy_in", "copy_out")
CONCURRENT_INDEX = re.compile(rb"\s*create\s+(unique\s+)?index\s+concurrently\b", re.IGNORECASE)
COMMIT = Statement(b"COMMIT", "commit")


class Transaction:
    def __init__(self, channel: Channel, effects: Effects, on_refusal: Callable[[Failure], None]) -> None:
        self.channel, self.backend, self.judge = channel, channel.backend, channel.judge
        self.effects, self.on_refusal = effects, on_refusal
        self.fresh = True  # no statement has been bound or run since the server was last ready
        self.in_block = False  # after BEGIN
        self.aborted = False
        self.wrote = False  # in this request
        self.counting = False  # what it changes is checked before it commits
        self.ours = False  # the client takes it for ended with this request, so we must end it

    def on_ready(self) -> None:
        status = self.backend.status
        if status == b"I":
            self.ended()
        self.fresh, self.wrote, self.in_block, self.aborted = True, False, status != b"I", status == b"E"
        self.effects.reach.known.clear()

    def ended(self) -> None:
        self.in_block = self.aborted = self.counting = self.ours = False
        self.effects.counts = None

    @property
    def watched(self) -> bool:
        return self.counting or self.ours or self.judge.guards().any

    def begin(self) -> None:
        """For what a server runs differently outside a block."""
        if not (self.in_block or self.backend.skipping):
            self.channel.run_alone(b"BEGIN", b"CN")
            self.in_block = self.ours = True

    async def prepare(self, statement: Statement, asks: bool) -> list[Action]:
        """Before a statement is planned or run. Gives the reads that a budget counts."""
        fresh, self.fresh, reads = self.fresh and not self.in_block, False, []
        if self.aborted or not self.watched or statement.kind in ("rollback", "rollback_to"):
            return []
        guards, effects = self.judge.guards(), self.effects
        locks = re.match(rb"\s*lock\b", statement.text, re.IGNORECASE)  # a query would take the snapshot
        if guards.any and not locks:
            reads = await effects.follow(statement, asks)
        runs = statement.kind in READS_OR_WRITES_ROWS or statement.changes_rows or bool(statement.runs_code)
        runs = runs and not CONCURRENT_INDEX.match(statement.text)
        if self.counting or (runs and guards.writes and not self.judge.read_only()):
            await self.refuse_late_code(statement)
            if statement.kind == "other" and statement.runs_code:
                self.begin()  # outside a block, a procedure could commit
            await effects.start_counting()
            self.counting = True
        elif fresh and statement.kind == "other" and effects.reach.known:
            await self.channel.sync_quietly()  # VACUUM and its kin must be first in their transaction
        return [one for one in reads if self.judge.authority.counts(one, "rows")]

    async def refuse_late_code(self, statement: Statement) -> None:
        """A cursor WITH HOLD runs its query during the commit, after the last count."""
        if not statement.held:
            return
        calls = statement.runs_code
        if calls := calls or [
            one for one in await self.effects.reach.behind(statement, True) if one.name == CALL
        ]:
            reason = "a cursor WITH HOLD calls its functions at commit, where changes cannot be counted"
            raise self.judge.refusal("uncountable", reason, "declare it without HOLD", calls[0])

    async def starting(self, statement: Statement) -> None:
        """Just before the statement is sent to run."""
        if statement.kind == "commit":
            try:
                await self.before_commit()
            except Failure:
                self.ours = True  # a COMMIT that fails still ends the transaction
                raise
        self.wrote |= statement.writes

    async def before_commit(self) -> None:
        if self.wrote or self.counting:
            await self.channel.settle()
        if self.counting and not (self.aborted or self.backend.skipping):
            await self.effects.start_counting()
            if self.effects.counts and not self.effects.counts.any_locked():
                return
            # Deferred triggers fire now. Outside a block the server warns, and still does it.
            self.channel.run_alone(b"SET CONSTRAINTS ALL IMMEDIATE", b"C").unwarned = True
            await self.effects.pay(COMMIT)

    async def sent(self, statement: Statement) -> None:
        """Notes what the statement does if it succeeds. If not, the server's next status corrects that."""
        if statement.kind not in ("query", "execute", "cursor") or statement.runs_code:
            self.effects.reach.known.clear()
        if self.backend.skipping:
            return
        if statement.kind == "begin":
            self.in_block, self.ours = True, False
        elif statement.kind == "rollback_to":
            self.aborted, self.effects.counts = False, None
        elif statement.kind in ("commit", "rollback"):
            self.ended()
            if b"chain" in statement.text.lower():  # AND CHAIN, or just a comment
                await self.channel.sync_quietly()
                self.in_block = self.backend.status != b"I"

    async def finish(self, tag: bytes = b"") -> None:
        """Ends the request. The `tag` of its last statement is told only if the commit succeeds."""
        backend, channel = self.backend, self.channel
        if self.ours or not self.in_block:
            try:
                await self.before_commit()
            except Failure as failure:
                self.on_refusal(failure)
                channel.fail(failure.response)
                await channel.settle()
        if self.ours:
            await channel.settle()
        if failed := backend.skipping:
            tag = b""
        if self.ours:
            if failed:
                backend.send(wire.SYNC, b"Z")
                await channel.settle()
            channel.run_alone(b"ROLLBACK" if failed else b"COMMIT", b"C").unwarned = True
        backend.send(wire.SYNC).last = tag
