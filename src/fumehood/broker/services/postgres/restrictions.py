"""What a policy's deny rules, ask rules and row budgets restrict in one database, and so must be followed."""

from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook
from fumehood.policy.rule_types import Rule, covers

CHANGES = ("postgres:insert", "postgres:update", "postgres:delete")
SELECT, TRUNCATE, DDL = "postgres:select", "postgres:truncate", "postgres:ddl"
CALL, ADMIN = "postgres:call", "postgres:admin"
WRITES = (*CHANGES, TRUNCATE, DDL, CALL, ADMIN)


class Restrictions:
    def __init__(self, policy: Policy, service: str) -> None:
        rules = [rule for rule in policy.rules if rule.effect != "allow" and is_about(rule, service)]
        budgets = [budget.as_rule() for budget in policy.budgets if "rows" in budget.sum]
        budgets = [rule for rule in budgets if is_about(rule, service)]
        self.reads = any_covers(rules + budgets, SELECT) or any_covers(rules, CALL)
        self.writes = any_covers(rules, *CHANGES, TRUNCATE) or any_covers(budgets, *WRITES)
        self.schema = any_covers(rules, DDL)
        self.any = self.reads or self.writes or self.schema
        self.exact_allows = Rulebook(
            tuple(
                Rule(effect="allow", action=rule.action, resource=exact, when=rule.when, during=rule.during)
                for rule in policy.rules
                if rule.effect == "allow"
                and (exact := tuple(name for name in rule.resource or () if "*" not in name))
            )
        )

    def is_named_exactly(self, action: Action) -> bool:
        """Whether an allow rule names it with no wildcard. What it reads is then not followed."""
        return self.exact_allows.decide(action, True).effect == "allow"


def is_about(rule: Rule, service: str) -> bool:
    starts = [pattern.partition("/")[0].casefold() for pattern in rule.resource or ("*",)]
    return any("*" in start or start == service.casefold() for start in starts)


def any_covers(rules: list[Rule], *names: str) -> bool:
    return any(covers(pattern, name) for rule in rules for pattern in rule.action for name in names)
