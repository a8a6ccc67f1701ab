"""Decides each action by the policy, and logs the decision before anything acts on it."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from fumehood.authority.wording import decision_for
from fumehood.model import Action, Decision, Denial
from fumehood.policy import Policy
from fumehood.policy.hosts import canonical_host, grant_host
from fumehood.policy.matching import Rulebook

ANY_PORT = 65536  # no rule can name it, so only those for every port cover it
MAX_TEXT = 2048  # bytes of each text in a record


def cut(text: str) -> str:
    """The workload chooses how long a path is, but not how much is kept of it."""
    whole = text.encode(errors="backslashreplace")
    if len(whole) <= MAX_TEXT:
        return text
    from hashlib import sha256

    start = whole[:MAX_TEXT].decode(errors="ignore")
    return f"{start}... ({len(whole)} bytes, sha256:{sha256(whole).hexdigest()})"


class Authority:
    """`log(type, **fields)` gives the event's number, or raises."""

    def __init__(self, policy: Policy, log: Callable[..., int], on_denial: Callable[[Denial], None]) -> None:
        self.log = log
        self.on_denial = on_denial
        self.update(policy)

    def update(self, policy: Policy) -> None:
        """Puts other rules in force, all at once."""
        self.policy, self.rules = policy, Rulebook(policy.rules, policy.network.allow)

    def check(self, action: Action) -> Decision:
        """The decision alone, with no record. Attributes that are left out count as absent."""
        return self._decide(action, inspected=False)

    async def authorize(self, actions: Sequence[Action]) -> Decision:
        """Allows only if every action is allowed and logged. The attributes in `needs` must be there."""
        decisions = [self._record(action, self._decide(action, inspected=True)) for action in actions]
        for effect in ("deny", "ask", "allow"):
            for decision in decisions:
                if decision.effect == effect:
                    return decision
        return Decision("deny", None, "the request makes no known action", "no_action", "send another")

    def refuse(self, action: Action, code: str, reason: str, remedy: str) -> Decision:
        """Records a denial that the caller decided."""
        return self._record(action, Decision("deny", None, reason, code, remedy))

    def still_allows(self, actions: Sequence[Action]) -> bool:
        """Whether what was allowed earlier may go on. Only a denial is logged."""
        for action in actions:
            decision = self._decide(action, inspected=True)
            if decision.effect != "allow":
                self._record(action, decision)
                return False
        return True

    def needs(self, action: Action) -> set[str]:
        """The roots of the attributes that the decision reads."""
        return self.rules.needs(action)

    def may_resolve(self, host: str) -> bool:
        """Whether the name is a service's, or some port of it could be allowed."""
        try:
            host = grant_host(canonical_host(host))
        except ValueError:
            return False
        if any(service.endpoint.host == host for service in self.policy.services.values()):
            return True
        targets = self.rules.for_host(host)
        allowed = {port for t in targets if t.rule.rule.effect != "deny" for port in t.ports or (ANY_PORT,)}
        for target in targets:
            if target.rule.rule.effect == "deny" and not target.rule.checks:
                allowed -= set(target.ports or allowed)
        return bool(allowed)

    def ports(self, host: str | None = None) -> set[int]:
        """The ports that services and grants name outright, for one host or for all."""
        host = host and grant_host(host)
        endpoints = [service.endpoint for service in self.policy.services.values()]
        if host is None:
            targets = [target for section in self.rules.sections("net:connect") for target in section.hosts]
        else:
            # A listener inside takes the port from the workload, so *:8080 does not earn one.
            targets = [t for t in self.rules.for_host(host) if host != "localhost" or t.source == host]
        granted = {port for t in targets if t.rule.rule.effect != "deny" for port in t.ports or ()}
        return granted | {endpoint.port for endpoint in endpoints if host in (None, endpoint.host)}

    def _decide(self, action: Action, inspected: bool) -> Decision:
        try:
            verdict = self.rules.decide(action, inspected)
            if verdict.code == "unreadable" and verdict.rule is None:
                remedy = "send a shorter path with fewer escapes, or use fewer * in the rules' resources"
                return Decision("deny", None, verdict.detail, verdict.code, remedy)
            return decision_for(action, verdict)
        except Exception as error:  # its text could hold an attribute's value
            reason = f"the request could not be decided ({type(error).__name__})"
            return Decision("deny", None, reason, "undecidable", "send a well-formed host, path and body")

    def _record(self, action: Action, decision: Decision) -> Decision:
        effect, rule, reason = decision.effect, decision.rule, cut(decision.reason)
        code, remedy, event = decision.code, cut(decision.remedy), None
        name, resource = cut(action.name), cut(action.resource)
        try:
            event = self.log(
                "decision",
                action=name,
                resource=resource,
                effect=effect,
                rule=rule,
                code=code,
                reason=reason,
                remedy=remedy,
            )
        except Exception:
            if effect != "deny":
                effect, rule, code, reason = "deny", None, "audit_failed", "the decision could not be logged"
                remedy = "make room for the audit log in FUMEHOOD_HOME, and start a new sandbox"
        if effect == "deny":
            with suppress(Exception):  # the answer is no, whether or not the user can be told
                self.on_denial(Denial(name, resource, code, rule, reason, remedy))
        return Decision(effect, rule, reason, code, remedy, event)
