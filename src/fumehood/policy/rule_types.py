"""A rule as data. `rules` reads and checks it, and `matching` applies it."""

from typing import Literal

import msgspec

from fumehood.policy.hours import During

Effect = Literal["allow", "ask", "deny"]
Value = str | bool | int | float
TEXT_ROOTS = ("query", "form")  # these have no types and no nesting


class Condition(msgspec.Struct, frozen=True):
    """All that is stated must hold. `values` are alternatives."""

    values: tuple[Value, ...] = ()
    min: int | float | None = None
    max: int | float | None = None
    regex: str | None = None
    present: bool | None = None


class Rule(msgspec.Struct, frozen=True, kw_only=True):
    effect: Effect
    action: tuple[str, ...]
    name: str = ""
    resource: tuple[str, ...] | None = None
    when: dict[str, Condition] = {}
    only: tuple[str, ...] | None = None
    during: During | None = None


def rule_name(rule: Rule, index: int) -> str:
    return rule.name or f"rules[{index}]"


def covers(pattern: str, action: str) -> bool:
    return action.startswith(pattern[:-1]) if pattern.endswith("*") else action == pattern
