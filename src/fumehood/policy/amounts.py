"""Whether a budget covers an action, and how much that takes from it, in exact decimals."""

import re
from collections.abc import Iterator, Mapping
from decimal import Context, Decimal, Inexact
from functools import cached_property, reduce
from typing import TYPE_CHECKING

from fumehood.model import Action
from fumehood.policy import budgets
from fumehood.policy.conditions import ABSENT, NUMBER, Attributes, keys_for
from fumehood.policy.matching import Rulebook, Verdict, attributes_of
from fumehood.policy.patterns import Budget, UnreadableError
from fumehood.policy.rules import TEXT_ROOTS

if TYPE_CHECKING:
    from fumehood.policy.aws_effects import Effect
    from fumehood.policy.aws_restrictions import Restrictions

MAX_AMOUNT = 10**30  # more than any `max`
# It starts with a letter, since a lenient server would read 5000@a.test as an amount.
ADDRESS = r"(?ai)(?!infinity)[a-z][\w.+'=-]*@[\w.-]+"
EXACT = Context(prec=100, Emin=-400, traps=[Inexact])


class Meter:
    """One budget, ready to match. What cannot be judged raises UnreadableError."""

    def __init__(self, budget: budgets.Budget) -> None:
        self.sum, self.rule = budget.sum, budget.as_rule()
        self.rules = Rulebook((self.rule,))

    @cached_property
    def aws(self) -> "Restrictions":
        from fumehood.policy.aws_restrictions import Restrictions

        return Restrictions((self.rule,), summing=True)

    def covers(self, action: Action, inspected: bool = False) -> bool:
        return _holds(self.rules.decide(action, inspected)) or bool(self._effects(action))

    def amount(self, action: Action, inspected: bool = False) -> Decimal:
        if not (effects := self._effects(action)):
            return self._own(action, inspected)
        items: dict[int, Decimal] = {}
        for effect in effects:
            items[effect.item] = max(items.get(effect.item, Decimal(0)), self._share(action, effect))
        total = reduce(EXACT.add, items.values())
        return (
            max(total, self._own(action, inspected))
            if _holds(self.rules.decide(action, inspected))
            else total
        )

    def _own(self, action: Action, inspected: bool) -> Decimal:
        return _total(self.sum, attributes_of(action, inspected, Budget())) if self.sum else Decimal(1)

    def _effects(self, action: Action) -> "list[Effect]":
        """The covered operations whose effect a call to AWS has."""
        matches = self.aws.matches(action) if action.name.startswith("aws:") else ()
        return [effect for effect, verdict in matches if _holds(verdict)]

    def _share(self, action: Action, effect: "Effect") -> Decimal:
        """An upload in parts counts once, at its start, and its bytes as they are sent."""
        by_size = self.sum == ("params.ContentLength",)
        if effect.role in (("start", "end") if by_size else ("part", "end")):
            return Decimal(0)
        for name in self.sum:
            if name.partition(".")[2].partition(".")[0].lower() in effect.unknown:
                other = effect.action.name
                raise UnreadableError(f"{action.name} can have the effect of {other}, and states no {name}")
        return self._own(effect.action, True)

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
    attributes.budget.spend(4)
    if value is None:
        yield ABSENT
    elif not path:
        yield _number(value, name, flat)
    elif isinstance(value, Mapping):
        exact, keys = keys_for(value, path, name, flat, attributes.budget)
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
