"""Whether a budget covers an action, and how much that takes from it, in exact decimals."""

import re
from collections.abc import Iterator, Mapping
from decimal import Context, Decimal, Inexact
from functools import reduce

from fumehood.model import Action
from fumehood.policy import budgets
from fumehood.policy.conditions import ABSENT, NUMBER, Attributes, keys_for
from fumehood.policy.kinds import Equivalent
from fumehood.policy.matching import Rulebook, Verdict, attributes_of
from fumehood.policy.patterns import UnreadableError, WorkLimit
from fumehood.policy.restrictions import Restrictions
from fumehood.policy.rule_types import TEXT_ROOTS

MAX_AMOUNT = 10**30  # more than any `max`
# It starts with a letter, since a lenient server would read 5000@a.test as an amount.
ADDRESS = r"(?ai)(?!infinity)[a-z][\w.+'=-]*@[\w.-]+"
EXACT = Context(prec=100, Emin=-400, traps=[Inexact])


class Meter:
    """One budget, ready to match. What cannot be judged raises UnreadableError."""

    def __init__(self, budget: budgets.Budget) -> None:
        self.sum, self.rule = budget.sum, budget.as_rule()
        self.rules = Rulebook((self.rule,))
        self.restrictions = Restrictions((self.rule,), for_budget=True)

    def covers(self, action: Action, inspected: bool = False) -> bool:
        return _holds(self.rules.decide(action, inspected)) or bool(self._equivalents(action))

    def amount(self, action: Action, inspected: bool = False) -> Decimal:
        if not (others := self._equivalents(action)):
            return self._own(action, inspected)
        items: dict[int, Decimal] = {}
        for other in others:
            share = self._own(other.action, True) if other.is_charged(action, self.sum) else Decimal(0)
            items[other.item] = max(items.get(other.item, Decimal(0)), share)
        total = reduce(EXACT.add, items.values())
        covered_itself = _holds(self.rules.decide(action, inspected))
        return max(total, self._own(action, inspected)) if covered_itself else total

    def _own(self, action: Action, inspected: bool) -> Decimal:
        return _total(self.sum, attributes_of(action, inspected, WorkLimit())) if self.sum else Decimal(1)

    def _equivalents(self, action: Action) -> list[Equivalent]:
        """The covered actions whose effect this one has."""
        return [other for other, verdict in self.restrictions.matches(action) if _holds(verdict)]

    def needs(self, action: Action) -> set[str]:
        try:
            rules = self.rules.covering(action) if self.sum or self.rules.conditional else []
        except UnreadableError:
            return set()  # `covers` will raise, whatever is read
        summed = {name.partition(".")[0] for name in self.sum}
        return {root for rule in rules for root in rule.reads | (summed & rule.kind.roots)}


def _holds(verdict: Verdict) -> bool:
    if verdict.code == "unreadable":
        raise UnreadableError(verdict.detail)
    return verdict.code == "denied_by_rule"


def _total(names: tuple[str, ...], attributes: Attributes) -> Decimal:
    """Of several attributes, such as to, cc and bcc, some may be absent, but not all."""
    amount, present = Decimal(0), False
    for name in names:
        root, _, path = name.partition(".")
        found = list(_amounts(attributes.root(root), path, name, attributes))
        numbers = [item for item in found if isinstance(item, Decimal)]
        if numbers and len(numbers) < len(found):
            raise UnreadableError(f"{name} is missing from an item, or is spelled in another way")
        present |= bool(numbers)
        try:
            for number in numbers:
                amount = EXACT.add(amount, number)
        except Inexact:
            raise UnreadableError(f"{name} has too many digits") from None
    if not present:
        raise UnreadableError(f"{' or '.join(names)} is missing")
    return amount


def _amounts(value: object, path: str, name: str, attributes: Attributes) -> Iterator[object]:
    flat = name.partition(".")[0] in TEXT_ROOTS
    attributes.work.spend(4)
    if value is None:
        yield ABSENT
    elif not path:
        yield _number(value, name, flat)
    elif isinstance(value, Mapping):
        exact, keys = keys_for(value, path, name, flat, attributes.work)
        if not exact:
            yield ABSENT
        for key, rest in keys:
            yield from _amounts(value[key], rest, name, attributes)
    elif isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value):
        if not value:
            yield Decimal(0)
        for item in value:
            yield from _amounts(item, path, name, attributes)
    else:
        raise UnreadableError(f"{name} has the wrong type")


def _number(value: object, name: str, flat: bool) -> Decimal:
    if isinstance(value, list | tuple):
        if flat:
            raise UnreadableError(f"{name} is repeated")
        if any(isinstance(item, list | tuple) for item in value):
            raise UnreadableError(f"{name} holds a list within a list")
        return Decimal(len(value))
    if isinstance(value, str) and len(value) < 255 and re.fullmatch(ADDRESS, value):
        return Decimal(1)  # in place of a list of one
    if isinstance(value, float):
        value = Decimal(float.__repr__(value))  # the digits as they were written: 0.1 is a tenth
    elif flat and isinstance(value, str) and re.fullmatch(NUMBER, value):
        value = Decimal(value)
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise UnreadableError(f"{name} is neither a list nor a plain number")
    number = Decimal(value)
    if not (number.is_finite() and 0 <= number < MAX_AMOUNT):
        raise UnreadableError(f"{name} is negative, too large or not finite")
    return number
