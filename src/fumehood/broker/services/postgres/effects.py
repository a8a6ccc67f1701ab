"""Holds what a statement really reads and changes against the deny rules, ask rules and budgets.

What it does without naming it needs no allow rule: that is the schema's doing, as with an audit trigger.
"""

from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal

from fumehood.broker.services.postgres.channel import Channel
from fumehood.broker.services.postgres.counts import READING, Change, Counts
from fumehood.broker.services.postgres.guards import CHANGES, DDL, SELECT, TRUNCATE
from fumehood.broker.services.postgres.reach import Reach, key
from fumehood.broker.services.postgres.statements import Failure, Statement, denial
from fumehood.model import Action

UNKNOWN = {"columns": ["*"], "has_where": True}  # of a change that the text does not show
Rows = tuple[list[Action], int]  # the same rows under each of their names, and how many they are


class Effects:
    def __init__(self, channel: Channel, ask: Callable[[list[Action], Statement], Awaitable[None]]) -> None:
        self.channel, self.judge, self.authority = channel, channel.judge, channel.judge.authority
        self.ask = ask
        self.reach = Reach(channel)
        self.counts: Counts | None = None  # the last reading in this transaction
        self.in_call: dict[str, Decimal] = {}  # by budget, what the request's earlier statements took

    async def follow(self, statement: Statement, asks: bool) -> list[Action]:
        """Raises if a rule stops what lies behind the statement's names. Gives all that it reads."""
        hidden = await self.reach.behind(statement)
        await self.screen(hidden, statement, asks)
        return [one for one in (*statement.actions, *statement.resumes, *hidden) if one.name == SELECT]

    async def screen(self, hidden: Sequence[Action], statement: Statement, asks: bool) -> None:
        authority, asking = self.authority, []
        for action in hidden:
            decision = self.judge.ruling(action)
            if decision.effect == "deny" and decision.code != "no_rule":
                with authority.lock:
                    raise Failure(denial(authority.record(action, decision)))
            if decision.effect == "ask" and asks:
                asking.append(action)
        if asking:
            named = map(authority.as_known, statement.actions + statement.resumes)
            answered = {rule for action in named for rule in authority.ask_rules(action)}
            asking = [one for one in asking if set(authority.ask_rules(authority.as_known(one))) - answered]
        if asking:
            await self.ask(asking, statement)

    async def start_counting(self) -> None:
        if self.counts is None:
            self.counts = Counts(await self.channel.rows(READING))

    async def changes(self, statement: Statement) -> list[Rows]:
        """What was changed since the last reading. Raises if a rule stops it, or it cannot be counted."""
        if (earlier := self.counts) is None:
            return []
        self.counts = Counts(await self.channel.rows(READING))
        found: list[Rows] = []
        for change in self.counts.since(earlier, statement.redefines):
            if not change.table.name:
                reason = (
                    "a table was dropped, or is newer than the transaction, so its rows cannot be counted"
                )
                raise self.judge.refusal("uncountable", reason, "drop it by name, or begin a new transaction")
            where = self.reach.place(change.table.schema, change.table.name)
            places = [where, *await self.reach.relatives(where, "parent")]
            altered = change.truncated and any(
                (one.name, one.resource) == (DDL, where) for one in statement.actions
            )
            if change.uncountable and not altered:
                await self.uncountable(change, places, statement)
            for verb, count in zip(CHANGES, change.rows, strict=False):
                named = [one for one in statement.actions if one.name == verb and one.resource in places]
                # Through a view, a change is as narrow as the statement's own.
                narrow = all(one.attributes["has_where"] for one in statement.actions if one.name == verb)
                attributes = named[0].attributes if named else UNKNOWN | {"has_where": narrow}
                if count > 0:
                    found.append((named + [Action(verb, place, attributes) for place in places], count))
        named_keys = set(map(key, statement.actions))
        hidden = {key(one): one for names, _ in found for one in names if key(one) not in named_keys}
        await self.screen(list(hidden.values()), statement, asks=True)
        return found

    async def uncountable(self, change: Change, places: list[str], statement: Statement) -> None:
        """Raises if a rule or a budget needs to know what happened to this table."""
        verbs = (TRUNCATE, "postgres:delete") if change.truncated else CHANGES
        possible = [Action(verb, place, UNKNOWN) for verb in verbs for place in places]
        for action in possible + statement.runs_code:
            if self.authority.counts(action, "rows"):
                reason = (
                    f"a budget counts rows, and {places[0]} {change.uncountable}, so they cannot be counted"
                )
                remedy = "use DELETE, a local table and track_counts = on; or narrow the budget"
                raise self.judge.refusal("uncountable", reason, remedy, action)
        await self.screen(possible, statement, asks=True)

    async def pay(
        self, statement: Statement, tag: bytes = b"", reads: Sequence[Action] = (), returned: int = 0
    ) -> None:
        """Each budget is charged for each row once, by however many names it covers the row."""
        changed = await self.changes(statement)
        if not self.authority.budgets:
            return
        charged: dict[str, int] = {}
        actions = []
        for names, count in changed:
            taken: dict[str, int] = {}
            actions += self.share([*names, *statement.runs_code], count, taken)
            charged |= {name: charged.get(name, 0) + count for name in taken}
        # The counters know nothing of views, and take a move between partitions for a delete and an insert.
        named = [one for one in statement.actions if one.name in CHANGES]
        measured = any(one in names for one in named for names, _ in changed)
        if statement.countable and tag and (len(named) == 1 or not measured):
            most = max((count for _, count in changed), default=0)  # a suspended portal has no tag yet
            actions += self.share(named, rows_in(tag) if tag[:1] == b"C" else most, charged)
        targets = {one.resource for one in named if one.name == "postgres:insert"}
        if statement.kind == "copy_out" or (targets and any(one.resource not in targets for one in reads)):
            returned = max(returned, rows_in(tag))  # a copy in another table could be read freely
        actions += self.share(reads, returned, charged)
        if actions:
            self.fit_call(actions, lambda summed: "rows" in summed)
            self.judge.expect(await self.authority.spend(actions, "rows"))

    def share(self, names: Sequence[Action], count: int, charged: dict[str, int]) -> list[Action]:
        """The actions that bring each budget which covers one of the names up to `count`."""
        assert self.authority.budgets
        budgets = [pair for pair in self.authority.budgets.compiled if "rows" in pair[0].sum]
        covered = [
            ([budget.name for budget, meter in budgets if meter.covers(self.authority.as_known(one))], one)
            for one in names
        ]
        actions = []
        for covering, action in sorted(covered, key=lambda pair: -len(pair[0])):
            due = max((count - charged.get(name, 0) for name in covering), default=0)
            if due > 0:
                charged.update({name: charged.get(name, 0) + due for name in covering})
                actions.append(Action(action.name, action.resource, action.attributes | {"rows": due}))
        return actions

    def fit_call(self, actions: Sequence[Action], due: Callable[[Sequence[str]], bool]) -> None:
        """A call is the whole request, but its statements reach the budgets one by one."""
        authority = self.authority
        if not authority.budgets or all(budget.scope != "call" for budget in authority.policy.budgets):
            return
        bill = authority.budgets.bill([authority.as_known(action) for action in actions], due, True)
        bill.local = [charge for charge in bill.local if charge.scope == "call"]
        for charge in bill.local:
            charge.amount += self.in_call.get(charge.name, 0)
        with authority.lock:
            bill.charge_local(take=False)
            for index, decision in bill.denied.items():
                raise Failure(denial(authority.record(actions[index], decision)))
        self.in_call |= {charge.name: charge.amount for charge in bill.local}


def rows_in(tag: bytes) -> int:
    """Of a CommandComplete message."""
    last = tag[5:-1].rpartition(b" ")[2]
    return int(last) if last.isdigit() else 0
