"""One PostgreSQL session in the supervisor: a decision before each statement, and payment before commit.

Up to a Sync, steps go to the server without waiting, as if all will succeed: it skips what follows an
error, and the backend then takes back what we noted. Nothing after a Sync or a Query is looked at until
the server has answered. So a name never means one text here and another there.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from fumehood.authority.pipeline import UNSEEN
from fumehood.gateway.link import Stream
from fumehood.gateway.messages import COMMAND_ENDED
from fumehood.gateway.postgres.backend import Sent
from fumehood.gateway.postgres.channel import Channel
from fumehood.gateway.postgres.login import Upstream
from fumehood.gateway.postgres.names import Names, weight
from fumehood.gateway.postgres.statements import Failure, Judge, Portal, Statement, shown
from fumehood.model import Action, Decision
from fumehood.protocols.postgres import steps, wire

MAX_AHEAD = 1024  # messages of a pipeline that the server has yet to answer
FUNCTIONS = ("postgres:call", "postgres:admin")
NO_CONTENT = {"begin", "commit", "rollback", "savepoint", "rollback_to", "release", "set", "show"}


class Session(Channel):
    def __init__(
        self, judge: Judge, stream: Stream, upstream: Upstream, pinned: dict[str, str], read_only: bool
    ) -> None:
        super().__init__(judge, stream, upstream)
        self.authority = judge.authority
        self.pinned = pinned | {"session_authorization": upstream.status.get("session_authorization", "")}
        self.names = Names(judge, self.hold)
        self.running: list[Action] = []  # new rules that deny one of these end the session
        self.read_only = read_only  # we have made that the server's default
        self.began_read_only = read_only  # which is what RESET goes back to
        self.between = True  # nothing has been sent since the server was last ready
        self.asking: asyncio.Task[Decision] | None = None
        self.unanswered: list[tuple[Decision, Action]] = []  # the approved statements, and the latest

    def on_setting(self, name: str, value: str) -> None:
        emptied = name == "search_path" and value in ("", '""')  # by pg_dump: unqualified names only fail
        if self.pinned.get(name, value) != value and not emptied:
            raise wire.Violation(f"{name} was changed, so the session's SQL can no longer be judged", "42501")
        if name == "default_transaction_read_only" and value != "on":
            self.read_only = False

    def allowed(self, decision: Decision, action: Action) -> None:
        self.judge.expect(decision)
        self.unanswered = [one for one in self.unanswered if one[0].code == "approved"] + [(decision, action)]

    def conclude(self, outcome: str, reason: str) -> None:
        while self.unanswered:
            self.authority.conclude(*self.unanswered.pop(0), outcome, reason)

    def end(self, farewell: bytes) -> None:
        self.conclude("failed", "the session ended before the server answered")
        super().end(farewell)

    def on_ready(self) -> None:
        self.conclude("sent", "the server answered")
        self.running.clear()
        self.between = True
        if self.backend.status == b"I":
            self.names.portals.clear()
            self.names.cursors.clear()  # one WITH HOLD has read all its rows by now

    async def run(self, key: bytes) -> None:
        backend, greeting = self.backend, wire.message(b"R", bytes(4))
        for name, value in self.upstream.status.items():
            self.on_setting(name, value)
            greeting += wire.message(b"S", f"{name}\0{value}\0".encode())
        backend.deliver(greeting + wire.message(b"K", key) + wire.message(b"Z", b"I"))
        self.upstream.serve(backend)
        while True:
            while not (self.steps or await self.has_step()):
                await self.pause(for_server=False)
            if backend.sent and (backend.sent[-1].kind in b"QS" or len(backend.sent) > MAX_AHEAD):
                await self.settle()
            if not backend.sent:
                self.running.clear()
            if self.read_only != self.judge.read_only() and self.between and backend.status == b"I":
                await self.follow_rules()
            if type(step := self.steps.popleft()) is steps.Late:
                self.late = True
                continue
            self.between = False
            if type(step) is steps.Terminate:
                await self.settle()
                return self.upstream.wire.write(wire.message(b"X"))
            if type(step) is steps.Sync:
                backend.send(wire.SYNC)
            elif not backend.skipping and (handler := HANDLERS.get(type(step))):
                try:
                    await handler(self, step)
                except Failure as failure:
                    self.fail(failure.response, simple=type(step) in (steps.Query, steps.FastPath))
                    await self.settle()

    async def follow_rules(self) -> None:
        """New rules have taken away the last write, or brought the first."""
        wanted = self.judge.read_only()
        sent = self.run_alone(b"SET default_transaction_read_only = %d" % wanted)
        sent.withheld = []
        self.backend.send(wire.SYNC, b"Z")
        await self.settle()
        if [answer[:1] for answer in sent.withheld] != [b"C"]:
            raise wire.Violation("the session could not be brought under the new rules", "42501")
        self.read_only = wanted

    def expect_reset(self, statements: Sequence[Statement]) -> None:
        """The server reports a RESET only when it is next ready, too late for what follows it."""
        if not self.began_read_only and any(one.kind in ("set", "discard") for one in statements):
            self.read_only = False

    def restrain(self, statements: Sequence[Statement]) -> None:
        """For a transaction that began before the rules took away the last write."""
        due = not self.read_only and self.judge.read_only() and self.backend.status != b"E"
        if due and not self.backend.skipping and any(one.kind not in NO_CONTENT for one in statements):
            self.run_alone(b"SET transaction_read_only = on", b"C")

    async def taint(self, statements: Sequence[Statement]) -> None:
        """Before the answer rather than its first row, since an error can quote a row too."""
        if self.judge.untrusted and any(one.kind not in NO_CONTENT for one in statements):
            await self.judge.gateway.ongoing.taint(self.judge.service, None)

    async def decide(self, text: bytes, statements: Sequence[Statement], bind: steps.Bind | None) -> None:
        """Raises unless all may run, or the server is skipping them anyway."""
        judge, authority = self.judge, self.authority
        actions = [action for statement in statements for action in statement.actions]
        if self.late and actions:
            raise judge.refusal(*COMMAND_ENDED, about=actions[0])
        asks = any(map(authority.may_ask, actions))
        if actions and (asks or authority.budgets):
            await self.settle()  # nothing is asked or spent for what the server would skip
            if self.backend.skipping:
                return
        for statement in statements:
            if (statement.writes and judge.read_only()) or authority.budgets:
                await judge.screen(statement)
                judge.counted(statement)
            if statement.resumes:
                self.recheck(statement.resumes)
        if actions and (asks or authority.deciders or (authority.budgets and authority.budgets.ledger)):
            await self.ask(actions, shown(text, statements, bind) if asks else UNSEEN)
            self.recheck(actions)  # new rules may have come between that task's end and now
        elif actions:
            self.allowed(await authority.authorize(actions, shown=UNSEEN, deferred=("rows",)), actions[0])
            self.running += actions

    async def ask(self, actions: list[Action], request: dict[str, Any]) -> None:
        """A decision that waits. In a task, so that the client can cancel it as a slow statement."""
        deciding = self.authority.authorize(actions, shown=request, deferred=("rows",))
        asking = self.asking = self.judge.gateway.spawn(deciding)
        try:
            await asyncio.wait([asking])
        finally:
            self.withdraw()
            self.asking = None
        if asking.cancelled():
            raise Failure(wire.error("57014", "canceling statement due to user request"))
        self.allowed(asking.result(), actions[0])

    def withdraw(self) -> bool:
        """Whether there was a question to withdraw."""
        return bool(self.asking and self.asking.cancel())

    def recheck(self, actions: list[Action]) -> None:
        """For what was authorized earlier, and goes on now."""
        if not self.authority.still_allows(actions):
            raise Failure(wire.error("42501", "fumehood: the statement is no longer allowed"))
        self.running += actions

    async def query(self, step: steps.Query) -> None:
        backend, judge = self.backend, self.judge
        await self.settle()
        if backend.skipping:
            return
        written, resolved = judge.read(step.sql), []
        names = self.names.draft() if len(written) > 1 else self.names
        for statement in written:  # each is read as those before it will have left the names
            if statement.kind == "prepare":
                await judge.screen(statement)
            resolved.append(names.resolve(statement))
            if names is not self.names:
                names.apply(statement)
        await self.decide(step.sql.text, resolved, None)
        if len(written) > 1:
            self.expect_reset(written)
        if any(map(judge.counted, resolved)) or (judge.read_only() and not self.read_only and written):
            return await self.one_by_one(written, resolved)
        await self.taint(resolved)
        backend.send(wire.query(step.sql.text)).undo = [self.names.apply(one) for one in written]
        if any(statement.kind == "copy_in" for statement in written):
            await self.settle()

    async def one_by_one(self, written: Sequence[Statement], resolved: Sequence[Statement]) -> None:
        """A Query that we must come between. With no Sync in it, it still is one transaction."""
        backend = self.backend
        try:
            for statement, real in zip(written, resolved, strict=True):
                if not (counted := self.judge.counted(real)):
                    await self.taint([real])
                self.restrain([real])
                sent = self.run_alone(statement.text)
                sent.undo = [self.names.apply(statement)]
                if counted:
                    backend.deliver(b"".join(await self.paid(sent, real, counted)))
                await self.settle()
                if backend.skipping:
                    break
        except Failure as failure:
            self.fail(failure.response)
        backend.send(wire.SYNC)

    async def paid(self, sent: Sent, statement: Statement, counted: list[Action]) -> list[bytes]:
        """The rows and tag once they are paid for, or the error. Till then nothing is sent that commits."""
        withheld: list[bytes] = []
        sent.withheld = withheld
        await self.settle()
        if not self.backend.skipping:
            try:
                await self.judge.pay(counted, withheld[-1])
            except Failure:
                if self.unanswered and self.unanswered[-1][0].code == "approved":
                    why = "its rows were refused, so it was rolled back"
                    self.authority.conclude(*self.unanswered.pop(), "refused", why)
                raise
        await self.taint([statement])
        return withheld

    def send(self, message: bytes, table: dict[bytes, Any], name: bytes, meaning: Any) -> None:
        if not self.backend.skipping:
            self.backend.send(message).undo.append(self.names.note(table, name, meaning))

    async def parse(self, step: steps.Parse) -> None:
        statement, *more = self.judge.read(step.sql) or [Statement(b"")]
        if more:
            raise Failure(wire.error("42601", "cannot insert multiple commands into a prepared statement"))
        await self.judge.screen(statement)
        statement.text = step.sql.text
        self.send(
            wire.parse(step.name, statement.text, step.types), self.names.statements, step.name, statement
        )

    async def bind(self, step: steps.Bind) -> None:
        statement = self.names.statement(step.statement)
        portal = Portal(statement, step)
        planned = statement.kind == "query"
        if planned and any(action.name in FUNCTIONS for action in statement.actions):
            await self.decide(statement.text, [statement], step)  # planning may already call the function
            portal.bind = None
        else:
            await self.judge.screen(statement)
        self.restrain([statement])
        self.send(wire.bind(step), self.names.portals, step.portal, portal)

    async def execute(self, step: steps.Execute) -> None:
        backend, names = self.backend, self.names
        portal = names.portal(step.portal)
        written = portal.statement
        self.expect_reset([written])
        statement = written if portal.started else names.resolve(written)
        if portal.bind:
            await self.decide(written.text, [statement], portal.bind)
        else:
            self.recheck(statement.actions + statement.resumes)
        if not (counted := [] if portal.started else self.judge.counted(statement)):
            await self.taint([statement])
        if portal.rest:
            await self.settle()
        if backend.skipping:
            return
        if not portal.rest or backend.status == b"E":
            # The server's tag counts only the rows of one Execute, so under a budget it gets just one.
            sent = backend.send(wire.execute(step.portal, 0 if counted else step.most))
            if portal.started:
                return
            # Taken back if this fails: ROLLBACK TO can bring back a portal that never ran.
            portal = Portal(statement, None, started=True)
            sent.undo.append(names.note(names.portals, step.portal, portal) + names.apply(written))
            if counted:
                portal.rest = await self.paid(sent, statement, counted)
                names.keep(weight(portal))
            elif statement.kind == "copy_in":
                await self.settle()
        if rest := portal.rest:
            count = step.most if 0 < step.most < len(rest) else len(rest)
            backend.deliver(b"".join(rest[:count]) + (wire.message(b"s") if count < len(rest) else b""))
            del rest[:count]

    async def describe(self, step: steps.Describe) -> None:
        if not step.portal and (statement := self.names.statements.get(step.name)):
            await self.judge.screen(statement)
        if not self.backend.skipping:
            self.backend.send(wire.about(b"D", step.portal, step.name))

    async def close(self, step: steps.Close) -> None:
        table: dict[bytes, Any] = self.names.portals if step.portal else self.names.statements
        self.send(wire.about(b"C", step.portal, step.name), table, step.name, None)

    async def flush(self, step: steps.Flush) -> None:
        self.backend.unsent.append(wire.FLUSH)

    async def fast_path(self, step: steps.FastPath) -> None:
        await self.settle()
        raise self.judge.refusal("forbidden", "fast-path calls are refused", "call the function in SQL")


# COPY data outside a COPY is dropped, as a server drops it.
HANDLERS: dict[type, Any] = {
    steps.Query: Session.query,
    steps.Parse: Session.parse,
    steps.Bind: Session.bind,
    steps.Execute: Session.execute,
    steps.Describe: Session.describe,
    steps.Close: Session.close,
    steps.Flush: Session.flush,
    steps.FastPath: Session.fast_path,
}
