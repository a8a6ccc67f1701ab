"""A verdict in words: a reason that the workload may be told, and a remedy for the user."""

import re

from fumehood.model import Action, Decision
from fumehood.policy.hosts import join_host_port
from fumehood.policy.matching import Verdict, place_of
from fumehood.policy.rules import ACTIONS, MAX_PATTERN


def decision_for(action: Action, verdict: Verdict) -> Decision:
    rule, remedy = verdict.rule, ""
    if verdict.code == "allowed":
        return Decision("allow", rule, "allowed by a rule", verdict.code)
    call = f"{action.name} {action.resource[:300]}"
    if verdict.code == "ask":
        reason = f"{call} needs a person's approval"
    elif verdict.code == "denied_by_rule":
        reason = f"a rule denies {call}"
        remedy = f"remove or narrow rule {rule!r}; then, unless another rule allows this, {grant(action)}"
    elif verdict.code == "unreadable":
        reason = verdict.detail
        remedy = f"correct the request, or take what cannot be read out of `when` or `only` in rule {rule!r}"
    else:
        reason = f"no rule allows {call}" + (" with these fields and values" if verdict.detail else "")
        remedy = f"{verdict.detail}; widen it, or {grant(action)}" if verdict.detail else grant(action)
    return Decision(verdict.effect, rule, reason, verdict.code, remedy)


def grant(action: Action) -> str:
    """The narrowest addition that allows the action."""
    if action.name == "net:connect":
        place = join_host_port(*place_of(action.resource))
        return f"add --allow '{place}'" if place.startswith("[") else f"add --allow {place}"
    name = action.name if action.name in ACTIONS else action.name.partition(":")[0] + ":*"
    # The workload chose the path: it must not get a grant of everything by asking for /**.
    resource = re.sub(r"\*+", "*", action.resource)
    if len(resource) > MAX_PATTERN:
        resource = resource[: MAX_PATTERN - 2].rstrip("/*.") + "**"
    lines = ["[[rules]]", 'effect = "allow"', f"action = {quoted(name)}", f"resource = [{quoted(resource)}]"]
    return "add this to the policy:\n" + "\n".join(lines)


def quoted(text: str) -> str:
    """As a TOML string, in printable ASCII."""
    return '"' + re.sub(r'[^ -~]|["\\]', lambda found: f"\\U{ord(found[0]):08x}", text) + '"'
