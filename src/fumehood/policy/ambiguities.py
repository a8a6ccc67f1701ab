"""Notes on rules and budgets that load, but whose author may have meant something else."""

from collections.abc import Iterable, Iterator

from fumehood.policy.budgets import Budget
from fumehood.policy.reader import shown
from fumehood.policy.rule_types import Rule, rule_name
from fumehood.policy.rules import kinds_of
from fumehood.policy.spellings import allow_note


def ambiguities(rules: Iterable[Rule], budgets: Iterable[Budget]) -> Iterator[str]:
    for index, rule in enumerate(rules):
        if rule.during and not rule.during.zone:
            how = "only when both agree" if rule.effect == "allow" else "by both"
            yield (
                f"Rule {shown(rule_name(rule, index))} could mean UTC or this machine's clock, so it holds "
                f'{how}. Add a zone to `during`, such as zone = "Europe/Berlin" or "UTC".'
            )
        for source in rule.resource or () if rule.effect == "allow" else ():
            if (note := allow_note(source)) and any(k.resource == "service" for k in kinds_of(rule.action)):
                yield f"Rule {shown(rule_name(rule, index))}: {note}."
    for budget in budgets:
        single = all(kind.counts_once for kind in kinds_of(budget.action))
        if single and budget.scope == "call" and not budget.sum and budget.max >= 1:
            yield (
                f"Budget {shown(budget.name)} limits nothing: each call counts as 1. "
                'Add `sum`, or write scope = "sandbox".'
            )
