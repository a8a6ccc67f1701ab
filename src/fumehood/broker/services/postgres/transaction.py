"""Comes between a session's statements and their commit, so that nothing commits unchecked.

A server finishes a statement whether or not its client is still there, and then commits if it was told to.
So whatever commits is sent only after the answer to the last write: if the gateway dies, it is never sent.
"""

import re

from fumehood.broker.services.postgres.channel import Channel
from fumehood.broker.services.postgres.effects import Effects, after_running
from fumehood.broker.services.postgres.reach import Traversal
from fumehood.broker.services.postgres.restrictions import DDL
from fumehood.broker.services.postgres.statements import Statement, StatementError
from fumehood.model import Action
from fumehood.protocols.postgres import wire

MAX_ROUNDS = 16  # of deferred triggers that defer others
UNNAMED = Statement(b"COMMIT", "commit")  # stands for changes that no statement has accounted for


class Transaction:
    def __init__(self, channel: Channel, effects: Effects) -> None:
        self.channel, self.backend, self.judge = channel, channel.backend, channel.judge
        self.effects, self.uncommitted = effects, effects.uncommitted
        self.held_open: Action | None = (
            None  # the procedure that we began a block for, so that it cannot commit
        )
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
            self.effects.hides_rows = False
        self.fresh, self.wrote, self.in_block, self.aborted = True, False, status != b"I", status == b"E"
        self.effects.catalogue.known.clear()

    def ended(self) -> None:
        self.uncommitted.rolled_back()
        self.held_open = None
        self.in_block = self.aborted = self.counting = self.ours = False
        self.effects.counts, self.effects.unread = None, False

    @property
    def watched(self) -> bool:
        return self.counting or self.ours or self.judge.restrictions().any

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
        restrictions, effects, counts = self.judge.restrictions(), self.effects, self.judge.authority.counts
        locks = statement.alone and statement.name == b"lock"  # a query would take the snapshot
        if restrictions.any and not locks:
            reads = [one for one in await effects.follow(statement, asks) if counts(one, "rows")]
        runs = (statement.evaluates or bool(statement.runs_code)) and not statement.alone
        checked = restrictions.writes or (reads and statement.writes)
        if self.counting or (runs and checked and not self.judge.read_only()):
            await self.refuse_code_at_commit(statement)
            if statement.kind == "other" and statement.runs_code:
                if not self.in_block:
                    self.held_open = statement.runs_code[0]
                self.begin()  # outside a block, a procedure could commit
            await effects.start_counting()
            self.counting, effects.tables = True, None
            effects.unread |= runs
            if runs and any(one.name == DDL for one in statement.actions) and await self.runs_more(statement):
                await effects.list_tables()
        elif fresh and statement.kind == "other" and effects.catalogue.known:
            await self.channel.sync_quietly()  # VACUUM and its kin must be first in their transaction
        return reads

    def explain(self, error: bytes) -> bytes | None:
        """The denial, if the server's error is that a procedure could not commit inside our block."""
        if not (self.held_open and self.ours and b"\0C2D000\0" in error):
            return None
        reason = f"{self.held_open.resource} ends its own transaction, so its changes cannot be checked first"
        remedy = (
            "take COMMIT and ROLLBACK out of it and call it once for each batch, or run it"
            " under a policy with no row budget and no deny or ask rule on writes"
        )
        self.uncommitted.refused = True
        with after_running():
            return self.judge.refusal("uncountable", reason, remedy, self.held_open).response

    async def runs_more(self, statement: Statement) -> bool:
        """Whether a change to the schema may also run code, which could truncate or drop other tables."""
        if not statement.redefines or re.match(rb"\s*drop\b", statement.text, re.IGNORECASE):
            return not statement.redefines
        return bool((await Traversal(self.effects.catalogue, statement, everything=True).follow()).functions)

    async def refuse_code_at_commit(self, statement: Statement) -> None:
        """A cursor WITH HOLD runs its query during the commit, after the last count."""
        if statement.held:
            reach = Traversal(self.effects.catalogue, statement, everything=True)
            if calls := statement.runs_code or (await reach.follow()).functions:
                raise self.effects.held_cursor_refusal(calls[0])

    async def starting(self, statement: Statement) -> None:
        """Just before the statement is sent to run."""
        if statement.kind == "commit":
            try:
                await self.before_commit()
            except StatementError:
                self.ours = True  # a COMMIT that fails still ends the transaction
                raise
        elif statement.kind == "savepoint" and self.effects.unread and not self.aborted:
            # Planning can change rows, and a later denial would roll back only as far as here.
            with after_running():
                await self.effects.charge_rows(UNNAMED)
        elif statement.kind in ("other", "discard") and not self.in_block:
            self.uncommitted.forget()  # some of these commit by themselves
        self.wrote |= statement.writes

    async def before_commit(self) -> None:
        with after_running():
            await self.check_deferred()
        if not (self.aborted or self.backend.skipping):
            self.uncommitted.forget()

    async def check_deferred(self) -> None:
        if self.wrote or self.counting:
            await self.channel.wait_for_answers()
        if self.counting and not (self.aborted or self.backend.skipping):
            await self.effects.start_counting()
            if self.effects.counts and not (self.effects.unread or self.effects.counts.any_locked()):
                return
            # Deferred triggers fire now. Outside a block the server warns, and still does it.
            for _ in range(MAX_ROUNDS):
                self.channel.run_alone(b"SET CONSTRAINTS ALL IMMEDIATE", b"C").hides_warnings = True
                if not await self.effects.charge_rows(UNNAMED):  # a change may have deferred another trigger
                    return
            reason = "deferred triggers keep deferring others, so their changes cannot be counted"
            raise self.judge.refusal("uncountable", reason, "take SET CONSTRAINTS out of the trigger")

    async def sent(self, statement: Statement) -> None:
        """Notes what the statement does if it succeeds. If not, the server's next status corrects that."""
        if statement.kind not in ("query", "execute", "cursor") or statement.runs_code:
            self.effects.catalogue.known.clear()
        if self.backend.skipping:
            return
        if statement.kind == "begin":
            self.in_block, self.ours = True, False
        elif statement.kind == "rollback_to":
            self.aborted, self.effects.counts, self.uncommitted.refused = False, None, False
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
            except StatementError as failure:
                channel.fail(failure.response)
                await channel.wait_for_answers()
        if self.ours:
            await channel.wait_for_answers()
        if failed := backend.skipping:
            tag = b""
        if self.ours:
            if failed:
                backend.send(wire.SYNC, b"Z")
                await channel.wait_for_answers()
            channel.run_alone(b"ROLLBACK" if failed else b"COMMIT", b"C").hides_warnings = True
        backend.send(wire.SYNC).last = tag
