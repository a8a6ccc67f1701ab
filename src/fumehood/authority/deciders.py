"""Makes the deciders that a policy names. An engine's code is loaded only if it is used."""

from collections.abc import Mapping
from typing import Any, Protocol

from fumehood.authority.resources import Resources
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.deciders import Decider, decider_name
from fumehood.policy.matching import Rulebook
from fumehood.policy.patterns import UnreadableError
from fumehood.policy.reader import errors_at, shown
from fumehood.policy.rule_types import Effect, Rule


class Engine(Protocol):
    def needs(self, action: Action) -> set[str]: ...
    def decide(self, action: Action, context: Mapping[str, Any]) -> tuple[Effect, str]: ...
    def close(self) -> None: ...


class ScopedDecider:
    """An engine, asked only about some actions. They match as in a deny rule, so no spelling escapes."""

    def __init__(self, name: str, decider: Decider, engine: Engine) -> None:
        self.name, self.engine = name, engine
        self.everything = decider.action == ("*",) and decider.resource is None
        self.scope = Rulebook((Rule(effect="deny", action=decider.action, resource=decider.resource),))

    def covers(self, action: Action) -> bool:
        return self.everything or bool(self.scope.covering(action))

    def needs(self, action: Action) -> set[str]:
        try:
            return self.engine.needs(action) if self.covers(action) else set()
        except (UnreadableError, ValueError):
            return set()  # `decide` will fail in the same way, which denies

    def decide(self, action: Action, context: Mapping[str, Any]) -> tuple[Effect, str]:
        return self.engine.decide(action, context) if self.covers(action) else ("allow", "")

    def close(self) -> None:
        self.engine.close()


def make_deciders(policy: Policy, resources: Resources) -> list[ScopedDecider]:
    """Reads models, tuples and tokens. No server is called until there is something to decide."""
    made = []
    for index, decider in enumerate(policy.deciders):
        name = decider_name(decider, index)
        with errors_at(f"decider {shown(name)}"):
            made.append(ScopedDecider(name, decider, _engine(decider, policy, resources)))
    return made


def _engine(decider: Decider, policy: Policy, resources: Resources) -> Engine:
    from fumehood.authority.decider_client import DeciderClient

    url, ca_file = decider.url, policy.network.ca_file
    remote = DeciderClient(url, decider.token_env, resources, ca_file) if url else None
    if decider.engine == "opa" and remote:
        from fumehood.authority.opa import Opa

        return Opa(decider, remote)
    from fumehood.authority.openfga.engine import OpenFga

    return OpenFga(decider, policy.principal or "", remote)
