"""Allows an action if the principal passes every check that it maps to."""

import re
import time
from collections.abc import Mapping
from typing import Any

from fumehood.authority.decider_client import DeciderClient, NoAnswerError
from fumehood.authority.openfga.evaluator import CheckError, Fact, fault
from fumehood.authority.openfga.files import load_graph
from fumehood.authority.openfga.mapping import CheckMapping
from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy.deciders import SLOT, Decider
from fumehood.policy.patterns import UnreadableError
from fumehood.policy.rule_types import Effect


class OpenFga:
    """Asks the server, or with none the embedded evaluator."""

    def __init__(self, decider: Decider, principal: str, remote: DeciderClient | None) -> None:
        self.decider, self.principal, self.remote = decider, principal, remote
        self.mapped = [CheckMapping(check) for check in decider.checks]
        if remote is None:
            self.graph = load_graph(*decider.files())
            for index, check in enumerate(decider.checks):
                sample = Fact(principal, check.relation, re.sub(SLOT, "x", check.object))
                if why := fault(self.graph.model, sample, stored=False):
                    raise PolicyError(f"checks[{index}]: {why}", "correct it, the principal or the model")

    def needs(self, action: Action) -> set[str]:
        return {root for entry in self.mapped if entry.roots and entry.covers(action) for root in entry.roots}

    def decide(self, action: Action, context: Mapping[str, Any]) -> tuple[Effect, str]:
        deadline = time.monotonic() + self.decider.timeout
        try:
            entries = [entry for entry in self.mapped if entry.covers(action)]
            facts = [
                Fact(self.principal, e.check.relation, name) for e in entries for name in e.objects(action)
            ]
            if self.decider.unmapped != "allow" and not any(entry.names(action) for entry in entries):
                return "deny", "no OpenFGA check covers this action"
            for fact in dict.fromkeys(facts):
                if not self._holds(fact, deadline):
                    # Not the object, which may hold an attribute's value: those are never logged.
                    kind = fact.object.partition(":")[0]
                    return "deny", f"the principal lacks the relation {fact.relation} to this {kind}"
        except UnreadableError as error:
            return "deny", f"the OpenFGA check cannot be made: {error}"
        except (NoAnswerError, CheckError) as error:
            return "deny", f"OpenFGA gave no decision: {error}"
        return "allow", ""

    def _holds(self, fact: Fact, deadline: float) -> bool:
        if self.remote is None:
            if time.monotonic() > deadline:
                raise NoAnswerError("it did not answer in time")
            return self.graph.check(fact)
        question: dict[str, object] = {"tuple_key": fact._asdict()}
        if self.decider.model_id:
            question["authorization_model_id"] = self.decider.model_id
        answer = self.remote.post(f"/stores/{self.decider.store}/check", question, deadline)
        return answer.get("allowed") is True

    def close(self) -> None:
        if self.remote:
            self.remote.close()
