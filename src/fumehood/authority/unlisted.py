"""With `network.unlisted = "ask"`: which connections that no rule allows are put to a person.

Nothing here looks a name up, since the query alone would carry the name out.
"""

from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook, place_of
from fumehood.protocols.addresses import is_public
from fumehood.protocols.hosts import is_ip

# No public host has such a name. Behind a proxy, which resolves names itself, nothing else would stop one.
PRIVATE_DOMAINS = (".localhost", ".localdomain", ".local", ".internal", ".home.arpa")


def why_not_asked(policy: Policy, host: str) -> str:
    """What keeps every port of this canonical host from being a question. Empty if nothing does."""
    if any(service.claims(host) for service in policy.services.values()):
        return "another port of a service's host"  # it could lead around the service's rules
    if is_ip(host):
        return "" if is_public(host) else "an address that is not public"
    if host in policy.network.resolve or host in policy.network.private:
        return ""
    return "a private name" if "." not in host or host.endswith(PRIVATE_DOMAINS) else ""


def is_held_back(rules: Rulebook, action: Action, at: float | None) -> bool:
    """Whether the rules name this connection, and leave it out by their conditions, hours or taint."""
    if any(rule.effect == "allow" for rule in rules.covering(action)):
        return True
    return rules.decide(Action(action.name, action.resource), True, at).effect == "ask"


def may_ask_about(policy: Policy, rules: Rulebook, host: str) -> bool:
    """Whether some port of this canonical host could be a question."""
    if policy.network.unlisted != "ask" or why_not_asked(policy, host):
        return False
    return not any(t.rule.effect == "deny" and t.rule.always and not t.ports for t in rules.for_host(host))


def host_of(action: Action) -> str:
    return place_of(action.resource)[0]
