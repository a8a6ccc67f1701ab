"""Remedies that the general wording would get wrong: none may quietly undo a deny rule or an ask rule."""

from msgspec.structs import replace

from fumehood.authority.wording import grant
from fumehood.model import Action, Decision
from fumehood.policy.matching import Rulebook


def for_unseen(action: Action, restricted: str, exposes: str) -> str:
    """With no rule to paste, since the call may look harmless and the rule is not."""
    return (
        f"do without it, or add an ask rule for {action.name} {action.resource}, so that a person decides."
        f" Caution: an allow rule that names it gets round {restricted}, as it can {exposes}"
    )


def for_window(window: Action, behind: Action, restricted: str) -> str:
    return (
        f"caution: allowing {window.resource} by name gets round {restricted}, and exposes what it takes"
        f" from {behind.resource}. To trust it with that, {grant(window)}"
    )


def for_reset(action: Action, setval: Action) -> str:
    every = f"allow {setval.name} on {setval.resource}"
    if action.name == "postgres:update":
        return (
            f"to let every sequence be set, as a restore needs, {every}; for this one only, {grant(action)}"
        )
    return f"add an ask rule for {action.name} {action.resource}; or, to let every sequence be set, {every}"


def with_columns(decision: Decision, action: Action, rules: Rulebook) -> Decision:
    """A denial by a rule on columns, which leaving them out avoids. Any other is given back as it is."""
    rule = next((one.rule for one in rules.covering(action) if one.name == decision.rule), None)
    if decision.code != "denied_by_rule" or not rule or not (test := rule.when.get("columns")):
        return decision
    used = action.attributes.get("columns", [])
    alone = Rulebook((rule,))
    denied = [
        column
        for column in used
        if column != "*"
        and alone.decide(replace(action, attributes=action.attributes | {"columns": [column]}), True).rule
    ]
    if not (columns := ", ".join(denied or map(str, test.values)) or test.regex):
        return decision
    how = "" if denied else "in place of * or a whole row, "
    return replace(
        decision,
        reason=f"{decision.reason} for the column {columns[:200]}: {how}list the other columns",
        remedy=f"{how}list the columns that are needed, without {columns[:200]}; the policy need not change",
    )
