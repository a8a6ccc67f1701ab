"""Decides each action by the policy, and logs the decision before anything acts on it."""

import os
import time
from _thread import RLock
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from fumehood.authority.pipeline import Request
from fumehood.authority.questions import SANDBOX_ENDED, Questions
from fumehood.authority.waiting import INLINE, OnLoop, finish
from fumehood.authority.wording import WITH_REQUEST, cut, decision_for, not_logged, undecidable
from fumehood.model import Action, Decision, Denial, outcome_of
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook
from fumehood.protocols.hosts import canonical_host, grant_host

if TYPE_CHECKING:
    from fumehood.authority.aws import AwsRules
    from fumehood.authority.budgets import Budgets
    from fumehood.authority.deciders import Narrowed

ANY_PORT = 65536  # no rule can name it, so only those for every port cover it
MAX_APPROVED = 4096  # an older approved call that is still going on ends when it is next looked at


class Authority:
    """`log(type, **fields)` gives the event's number, or raises. It is called by one thread at a time."""

    def __init__(
        self,
        policy: Policy,
        log: Callable[..., int],
        on_denial: Callable[[Denial], None],
        *,
        state: str | None = None,
        owner: str = "",
        environ: Mapping[str, str] | None = None,
    ) -> None:
        self.log, self.on_denial, self.state, self.owner = log, on_denial, state, owner
        self.environ = os.environ if environ is None else environ
        self.lock = RLock()  # never held across a wait
        self.tainted = False
        self.on_taint: Callable[[], None] | None = None
        self.secrets: Callable[[], Sequence[bytes]] = tuple  # that no waiting request may show
        self.sources: set[str] = set()
        self.approved: dict[int, int] = {}
        self.questions, self.on_loop = Questions(self), OnLoop()
        self.policy = policy
        self.budgets: Budgets | None = None
        self.deciders: Sequence[Narrowed] = ()
        self.update(policy)

    def update(self, policy: Policy) -> None:
        """Puts other rules in force, all at once or not at all. Taint and what is spent stay."""
        rules, budgets, deciders = Rulebook(policy.rules, policy.network.allow), self.budgets, self.deciders
        if policy.budgets or budgets:
            from fumehood.authority.budgets import Budgets

            budgets = Budgets(policy, self.state, budgets)
        if policy.deciders != (self.policy.deciders if deciders else ()):
            from fumehood.authority.deciders import make_deciders

            deciders = make_deciders(policy, self.environ)
        with self.lock:
            self.policy, self.rules, self.budgets, self.deciders = policy, rules, budgets, deciders
            self.asking: list[tuple[str, Rulebook]] | None = None
            self.aws: AwsRules | None = None

    def check(self, action: Action, at: float | None = None) -> Decision:
        """The rules alone, with no record. Attributes that are left out count as absent."""
        return self.by_rules(self._supposed(action), False, at)

    def check_fully(self, action: Action, at: float | None = None) -> Decision:
        """Rules, deciders and budgets, with nothing spent, asked or logged. It may block."""
        action = self._supposed(action)
        return finish(Request(self, [action], INLINE).check(self.by_rules(action, False, at), at))

    async def authorize(
        self,
        actions: Sequence[Action],
        *,
        shown: dict[str, Any] | None = None,
        unmatched: str = "deny",
        always_ask: Mapping[str, str] = {},
        deferred: Sequence[str] = (),
    ) -> Decision:
        """Allows only if every action is allowed, paid for and logged. Never gives an ask.

        The attributes in `needs` must be there, but for the `deferred` ones, whose budgets wait for `spend`.
        `shown` is for the person asked. `always_ask` gives, by resource, why an allow is not enough.
        """
        if not always_ask and (decision := self._allowed_outright(actions)):
            return decision
        return await Request(self, actions, self.on_loop).authorize(shown, unmatched, always_ask, deferred)

    def authorize_blocking(
        self,
        actions: Sequence[Action],
        *,
        shown: dict[str, Any] | None = None,
        unmatched: str = "deny",
        always_ask: Mapping[str, str] = {},
        deferred: Sequence[str] = (),
    ) -> Decision:
        """`authorize` with no event loop, from any thread."""
        if not always_ask and (decision := self._allowed_outright(actions)):
            return decision
        return finish(Request(self, actions, INLINE).authorize(shown, unmatched, always_ask, deferred))

    async def spend(self, actions: Sequence[Action], attribute: str) -> Decision:
        """Reserves the budgets on an attribute that `authorize` deferred, and that the actions now have."""
        return await Request(self, actions, self.on_loop).spend(attribute)

    def counts(self, action: Action, attribute: str) -> bool:
        """Whether some budget sums this attribute of the action."""
        return self.budgets is not None and self.budgets.counts(self.as_known(action), attribute)

    def spent(self) -> list[dict[str, Any]]:
        """The sandbox's budgets, and the shared ones as it last left them. Does not block."""
        with self.lock:
            return self.budgets.spent() if self.budgets else []

    def taint(self, source: str) -> None:
        """Call it before untrusted content is delivered, and deliver none if it raises."""
        with self.lock:
            if source in self.sources:
                return
            self.log("taint", source=cut(source))
            self.sources.add(source)
            first, self.tainted = not self.tainted, True
        if first and self.on_taint:
            self.on_taint()

    def refuse(self, action: Action, code: str, reason: str, remedy: str, again: bool = False) -> Decision:
        """Records a denial that the caller decided. With `again`, the user has been told of it already."""
        with self.lock:
            return self.record(action, Decision("deny", None, reason, code, remedy), again=again)

    def fail(self, allowed: Decision | None, action: Action, outcome: str, *why: str) -> Decision:
        """Records that a call did not go through. `why` is the code, the reason and the remedy."""
        code, reason, remedy = why
        extra = {"outcome": outcome} | ({"of": allowed.event} if allowed and allowed.event else {})
        with self.lock:
            return self.record(action, Decision("deny", None, reason, code, remedy), extra)

    def conclude(self, allowed: Decision, action: Action, outcome: str, reason: str) -> None:
        """Logs how an allowed call ended. Unless a person approved it, its allow stands for `sent`."""
        if outcome == "sent" and allowed.code != "approved":
            return
        call = {"action": cut(action.name), "resource": cut(action.resource)}
        with self.lock, suppress(Exception):  # it has happened, whether or not the log can say so
            self.log("outcome", of=allowed.event, **call, outcome=outcome, reason=reason)

    def still_allows(self, actions: Sequence[Action]) -> bool:
        """Whether the very actions that were authorized may go on. Only a denial is logged."""
        with self.lock:
            for action in actions:
                decision = self.by_rules(self.as_known(action), True)
                if decision.effect == "ask":
                    if self.approved.get(id(action)) == hash((action.name, action.resource)):
                        continue
                    decision = Decision(
                        "deny", decision.rule, decision.reason, "not_approved", "send it again"
                    )
                if decision.effect == "deny":
                    self.record(action, decision)
                    return False
            return True

    async def deciders_still_allow(self, actions: Sequence[Action]) -> bool:
        """Asks them again, now that the sandbox is tainted. Anything but a plain yes ends the call."""
        request = Request(self, [self.as_known(action) for action in actions], self.on_loop)
        decisions = [Decision("allow", None, "")] * len(actions)
        try:
            await request.consult(decisions, self.tainted)
        except Exception as error:
            decisions = [undecidable(error)] * len(actions)
        for action, decision in zip(actions, decisions, strict=True):
            if decision.effect != "allow":
                self.refuse(action, decision.code or "not_approved", decision.reason, "send it again")
                return False
        return True

    def needs(self, action: Action) -> set[str]:
        """The roots of the attributes that rules, budgets and deciders read."""
        roots = self.rules.needs(action)
        if self.budgets:
            roots = roots | self.budgets.needs(action)
        for decider in self.deciders:
            roots = roots | decider.needs(action)
        return roots

    def may_ask(self, action: Action) -> bool:
        """Whether a person might be shown this action. Of the deciders, only OPA can ask."""
        if (
            self.rules.asks
            and action.name.startswith("aws:")
            and self._aws_rules().may_ask(self.as_known(action))
        ):
            return True
        return self.rules.may_ask(action) or any(one.engine == "opa" for one in self.policy.deciders)

    def could_ask(self, actions: Sequence[Action]) -> bool:
        """Whether a person may be asked as things stand. If not, nothing of the request need be held."""
        if not any(map(self.may_ask, actions)):
            return False
        effects = {self.check(action).effect for action in actions}
        return "deny" not in effects and ("ask" in effects or bool(self.policy.deciders))

    def close(self) -> None:
        """Withdraws the open questions. Call it before the log is sealed."""
        self.questions.close()
        self.on_loop.close()
        for decider in self.deciders:
            decider.close()

    def may_resolve(self, host: str) -> bool:
        """Whether the name is a service's, or some port of it could be allowed."""
        try:
            host = grant_host(canonical_host(host))
        except ValueError:
            return False
        if self.service_ports(host):
            return True
        targets = self.rules.for_host(host)
        allowed = {port for t in targets if t.rule.rule.effect != "deny" for port in t.ports or (ANY_PORT,)}
        for target in targets:
            if target.rule.rule.effect == "deny" and target.rule.always:
                allowed -= set(target.ports or allowed)
        return bool(allowed)

    def ports(self, host: str | None = None) -> set[int]:
        """The ports that services and grants name outright, for one host or for all."""
        host = host and grant_host(host)
        if host is None:
            targets = [target for section in self.rules.sections("net:connect") for target in section.hosts]
        else:
            # A listener inside takes the port from the workload, so *:8080 does not earn one.
            targets = [t for t in self.rules.for_host(host) if host != "localhost" or t.source == host]
        granted = {port for t in targets if t.rule.rule.effect != "deny" for port in t.ports or ()}
        return granted | self.service_ports(host)

    def service_ports(self, host: str | None) -> set[int]:
        return {
            service.endpoint.port
            for service in self.policy.services.values()
            if host is None
            or host == service.endpoint.host
            or (not service.url and service.claims(host, service.endpoint.port))
        }

    def _aws_rules(self) -> "AwsRules":
        from fumehood.authority.aws import AwsRules

        with self.lock:
            self.aws = self.aws or AwsRules(self.policy.rules)
            return self.aws

    def _allowed_outright(self, actions: Sequence[Action]) -> Decision | None:
        """The commonest request, one action that only the rules speak of, skips the pipeline."""
        with self.lock:
            if len(actions) != 1 or self.budgets or self.deciders or id(actions[0]) in self.approved:
                return None
            decision = self.by_rules(self.as_known(actions[0]), True)
            return self.record(actions[0], decision) if decision.effect == "allow" else None

    # The rest is for the pipeline.

    def as_known(self, action: Action) -> Action:
        """With `tainted` as we know it, whatever the caller said. Left out, it reads as false."""
        if not self.tainted and "tainted" not in action.attributes:
            return action
        attributes = {**action.attributes, "tainted": self.tainted}
        return Action(action.name, action.resource, attributes, action.unreadable)

    def _supposed(self, action: Action) -> Action:
        return action if "tainted" in action.attributes and not self.tainted else self.as_known(action)

    def by_rules(self, action: Action, inspected: bool, at: float | None = None) -> Decision:
        try:
            at = time.time() if at is None else at
            verdict = self.rules.decide(action, inspected, at)
            if verdict.code == "unreadable" and verdict.rule is None:
                remedy = "send a shorter path with fewer escapes, or use fewer * in the rules' resources"
                return Decision("deny", None, verdict.detail, verdict.code, remedy)
            decision = decision_for(action, verdict)
            if decision.effect != "deny" and action.name.startswith("aws:"):
                return self._aws_rules().tighten(action, decision, inspected, at)
            return decision
        except Exception as error:
            return undecidable(error)

    def ask_rules(self, action: Action) -> list[str]:
        """Every ask rule that matches, spelt out in full: one that was edited is another."""
        with self.lock:
            if self.asking is None:
                rules = [rule for rule in self.policy.rules if rule.effect == "ask"]
                self.asking = [(repr(rule), Rulebook((rule,))) for rule in rules]
            verdicts = ((text, alone.decide(action, True)) for text, alone in self.asking)
            return [text for text, verdict in verdicts if verdict.code != "no_rule" or verdict.would_ask]

    def remember(self, action: Action, approved: bool) -> None:
        """By identity, so as to keep no body alive. A reused id is set right when it is allowed."""
        self.approved.pop(id(action), None)
        if approved:
            self.approved[id(action)] = hash((action.name, action.resource))
            if len(self.approved) > MAX_APPROVED:
                del self.approved[next(iter(self.approved))]

    def record(
        self, action: Action, decision: Decision, extra: Mapping[str, Any] = {}, again: bool = False
    ) -> Decision:
        """Logs one decision, with the lock held. An allow that cannot be logged becomes a denial."""
        effect, rule, reason = decision.effect, decision.rule, cut(decision.reason)
        code, remedy, event = decision.code, cut(decision.remedy), None
        name, resource = cut(action.name), cut(action.resource)
        if effect == "deny":
            extra = {"outcome": "withdrawn" if reason == SANDBOX_ENDED else outcome_of(name, code), **extra}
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
                **extra,
            )
        except Exception as error:
            if effect != "deny":
                effect, rule, reason, code, remedy, _ = astuple(not_logged(error))
        if effect == "deny" and decision is not WITH_REQUEST and not again:
            with suppress(Exception):  # the answer is no, whether or not the user can be told
                self.on_denial(Denial(name, resource, code, rule, reason, remedy, extra.get("outcome", "")))
        return Decision(effect, rule, reason, code, remedy, event)
