"""Deny rules, ask rules and budgets, applied to the other actions whose effect a call has."""

from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from fumehood.model import Action
from fumehood.policy.kinds import Equivalent
from fumehood.policy.matching import Rulebook, Verdict
from fumehood.policy.rule_types import Rule, rule_name
from fumehood.policy.rules import kind_of

MAX_BOOKS = 256  # the workload may be able to choose the variant


class Restrictions:
    def __init__(self, rules: Iterable[Rule], for_budget: bool = False) -> None:
        named = (replace(rule, name=rule_name(rule, index)) for index, rule in enumerate(rules))
        self.rules = [rule for rule in named if rule.effect != "allow"]
        self.for_budget = for_budget
        self.books: dict[tuple[type, Hashable], Rulebook] = {}

    def matches(self, action: Action, at: float | None = None) -> Iterator[tuple[Equivalent, Verdict]]:
        """Raises UnreadableError if the attributes cannot be read."""
        kind = kind_of(action.name)
        for other in kind.equivalents(action) if kind and self.rules else ():
            verdict = self._book(other).decide(other.action, True, at)
            if verdict.code != "no_rule":
                yield other, verdict
            elif verdict.would_ask:
                yield other, Verdict("ask", "ask", verdict.would_ask)

    def _book(self, other: Equivalent) -> Rulebook:
        key = type(other), other.variant
        if not (book := self.books.get(key)):
            if len(self.books) >= MAX_BOOKS:
                self.books.clear()
            rules = (other.restate(rule, self.for_budget) for rule in self.rules)
            book = self.books[key] = Rulebook(tuple(filter(None, rules)))
        return book
