"""Whether the hosts that someone adds to a running sandbox could then be reached."""

import asyncio
from collections.abc import Sequence

from fumehood.authority import Authority
from fumehood.broker.dial import Dialer, DialError
from fumehood.broker.gateway import Gateway
from fumehood.errors import DeniedError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.protocols.hosts import WEB_PORTS, host_pattern, is_ip, join_host_port

ANY_LABEL = "any-name"  # stands for all that a wildcard covers


async def check_added(gateway: Gateway, policy: Policy, entries: Sequence[str]) -> list[str]:
    """Raises DeniedError if an entry of `policy` would be in vain. Gives warnings."""
    trial = gateway.authority.with_only_rules(policy)
    trial.tainted = gateway.authority.tainted
    names: dict[str, int] = {}
    for entry in entries:
        host, named = host_pattern(entry)
        ports = (named,) if isinstance(named, int) else WEB_PORTS
        refusals = {port: refusal_of(trial, host.replace("*", ANY_LABEL), port) for port in ports}
        if refused := [port for port in ports if refusals[port]]:
            reason, remedy = refusals[refused[-1]] or ("", "")
            others = [join_host_port(host, port) for port in ports if port not in refused]
            # Another port of a service's host could lead around the service's rules.
            if others and not any(service.claims(host) for service in policy.services.values()):
                remedy += f"; or allow only {others[0]}"
            raise DeniedError(f"cannot allow {join_host_port(host, refused[-1])}: {reason}", remedy)
        if "*" not in host and host != "localhost" and not is_ip(host):
            names[host] = ports[-1]
    looked_up = (check_addresses(gateway.dialer, host, port) for host, port in names.items())
    return [warning for warning in await asyncio.gather(*looked_up) if warning]


def refusal_of(trial: Authority, host: str, port: int) -> tuple[str, str] | None:
    """The reason and the remedy."""
    for name, service in trial.policy.services.items():
        if service.claims(host, port):
            return f"it is the service {name}, where rules decide each call", "add a rule for the call"
    decision = trial.check(Action("net:connect", join_host_port(host, port)))
    if decision.effect == "allow":
        return None
    if decision.code not in ("ask", "denied_by_rule"):
        return decision.reason, decision.remedy
    does = "asks about" if decision.effect == "ask" else "denies"
    remedy = "remove or narrow that rule, with update_rules or in a new sandbox"
    return f"rule {decision.rule!r} {does} it, and that outweighs an allowed host", remedy


async def check_addresses(dialer: Dialer, host: str, port: int) -> str:
    """A name that does not resolve may yet, so that is only a warning."""
    try:
        found = await dialer.addresses(host, port, behind_proxy=True)  # which gives up soon
    except DeniedError as error:
        remedy = f"allow the address itself; or in a new sandbox, {error.remedy}"
        raise DeniedError(
            f"cannot allow {host}: it resolves to an address that is not public", remedy
        ) from None
    except DialError:
        found = []
    if found or dialer.proxies.choose(host, port):
        return ""
    return f"{host} did not resolve just now, so its addresses are yet to be checked; is the name right?"
