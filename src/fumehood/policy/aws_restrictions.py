"""Deny rules, ask rules and budgets, applied to the other operations whose effect a call to AWS has."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from fumehood.model import Action
from fumehood.policy.aws_effects import Effect, Role, effects_of
from fumehood.policy.matching import Rulebook, Verdict
from fumehood.policy.rules import Rule, rule_name

MAX_BOOKS = 256  # with a launch template, the workload chooses which parameters are unknown


def parameter_of(attribute: str) -> str:
    """The outermost, in lower case; empty for an attribute that is not a parameter."""
    root, _, path = attribute.partition(".")
    return path.partition(".")[0].lower() if root == "params" else ""


class Restrictions:
    """A condition on a parameter that the call does not settle is taken to hold."""

    def __init__(self, rules: Iterable[Rule], summing: bool = False) -> None:
        named = (replace(rule, name=rule_name(rule, index)) for index, rule in enumerate(rules))
        self.rules = [rule for rule in named if rule.effect != "allow"]
        self.summing = summing
        self.books: dict[tuple[frozenset[str], Role], Rulebook] = {}

    def matches(self, action: Action, at: float | None = None) -> Iterator[tuple[Effect, Verdict]]:
        """Raises UnreadableError if the parameters cannot be read."""
        for effect in effects_of(action) if self.rules else ():
            verdict = self._book(effect).decide(effect.action, True, at)
            if verdict.code != "no_rule":
                yield effect, verdict
            elif verdict.would_ask:
                yield effect, Verdict("ask", "ask", verdict.would_ask)

    def _book(self, effect: Effect) -> Rulebook:
        key = effect.unknown, effect.role
        if not (book := self.books.get(key)):
            if len(self.books) >= MAX_BOOKS:
                self.books.clear()
            rules = (self._restated(rule, effect.unknown, effect.role) for rule in self.rules)
            book = self.books[key] = Rulebook(tuple(filter(None, rules)))
        return book

    def _restated(self, rule: Rule, unknown: frozenset[str], role: Role) -> Rule | None:
        when = {name: test for name, test in rule.when.items() if parameter_of(name) not in unknown}
        if role == "change" and not any(map(parameter_of, when)):
            return None
        # The start of an upload was judged by the other conditions. Nobody is asked about every part.
        judged = when != rule.when or rule.only is not None or (role, rule.effect) == ("part", "ask")
        if role in ("part", "end") and judged and not self.summing:
            return None
        return replace(rule, when=when, only=None)
