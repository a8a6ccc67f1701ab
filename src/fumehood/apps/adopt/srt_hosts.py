"""srt's `network`, as allow entries and one rule that denies."""

import ipaddress

from fumehood.apps.adopt.srt_settings import Settings
from fumehood.errors import PolicyError
from fumehood.policy.network import allow_entry
from fumehood.protocols.hosts import WEB_PORTS, canonical_host, is_ip, join_host_port, split_host_port

# Each hands requests to something that may refuse them, by rules that the file does not hold.
FILTERS = ("httpProxyPort", "socksProxyPort", "mitmProxy", "filterRequest", "parentProxy")
BY_PATH = ("allowRead", "allowWrite", "askRead", "askWrite", "denyRead", "denyWrite")
LOOPBACK = ("127.0.0.1", "::1")
# The gateway lets no name lead to these, unless the policy has `private` or `resolve`.
NEVER_BY_NAME = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3", "::/127", "fc00::/7", "fe80::/10", "ff00::/8"),
)


class Hosts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.allow: list[str] = []
        self.deny: list[str] = []
        self.off: dict[str, str] = {}  # allow entries that were dropped, and why
        self._allowed(settings.texts("network.allowedDomains"))
        for entry in settings.texts("network.deniedDomains"):
            self._denied(entry)
        for entry in settings.texts("network.deniedResolvedAddresses"):
            self._denied_address("deniedResolvedAddresses", entry, None)
        for key in FILTERS:
            if settings.take(f"network.{key}") is not None:
                hint = "; Fumehood reads HTTPS_PROXY instead" * (key == "parentProxy")
                self._drop(self.allow, f"network.{key}", f"what it would refuse is unknown{hint}")
        for key in BY_PATH:
            for entry in settings.texts(f"network.{key}"):
                why = "rules on paths need a service, so the whole host is denied"
                settings.dropped.append(f"network.{key} {entry}: {why}")
                self._denied(entry.partition("/")[0], key)
        if portless := [entry for entry in self.allow if split_host_port(entry)[1] is None]:
            settings.stricter.append(f"ports 80 and 443 only, not every port, of: {', '.join(portless)}")
        if self.allow:
            settings.stricter.append("a name that leads to a private address needs a network.private entry")

    def _allowed(self, entries: list[str]) -> None:
        literals = []
        for entry in entries:
            try:
                canonical = allow_entry(entry)
            except PolicyError as error:
                self.settings.dropped.append(f"network.allowedDomains: {error.message}")
                continue
            host = split_host_port(entry)[0]
            if not (host.isascii() and host.lower().removesuffix(".") == host.lower()):
                why = "srt matches no request with this spelling"
                self.settings.dropped.append(f"network.allowedDomains {entry}: {why}")
            elif "*" not in host and canonical_host(host) in LOOPBACK:
                literals.append((entry, canonical))
            elif canonical not in self.allow:
                self.allow.append(canonical)
        for entry, canonical in literals:
            if canonical not in self.allow:
                self.off[canonical] = why = "here it would mean both 127.0.0.1 and ::1"
                self.settings.dropped.append(f"network.allowedDomains {entry}: {why}; see {canonical} below")

    def _denied(self, entry: str, key: str = "deniedDomains") -> None:
        try:
            host, port = split_host_port(entry)
            rule = join_host_port(host, port) if host == "*" else allow_entry(entry)
        except (ValueError, PolicyError):
            return self._drop(self.allow, f"network.{key} {entry}", "it cannot be read as a host")
        if rule not in self.deny:
            self.deny.append(rule)
        if "*" not in host and is_ip(address := canonical_host(host)):
            self._denied_address(key, address, port)  # srt also refuses each name that leads there

    def _denied_address(self, key: str, entry: str, port: int | None) -> None:
        what = f"network.{key} {entry}"
        try:
            denied = ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return self._drop(self.allow, what, "it cannot be read as an address range")
        covered = any(
            denied[0] in closed and denied[-1] in closed
            for closed in map(ipaddress.ip_network, NEVER_BY_NAME)
        )
        local = any(ipaddress.ip_address(address) in denied for address in LOOPBACK)
        affected = []
        for allowed in self.allow:
            host, own = split_host_port(allowed)
            on_port = port is None or port in ((own,) if own else WEB_PORTS)
            if on_port and (local if host == "localhost" else not (covered or is_ip(host))):
                affected.append(allowed)
        if affected:
            self._drop(affected, what, "no rule can test the address that a name leads to")

    def _drop(self, entries: list[str], what: str, why: str) -> None:
        effect = ", so the hosts that it narrows are commented out" if entries else ""
        self.settings.dropped.append(f"{what}: {why}{effect}")
        self.off |= dict.fromkeys(entries, f"narrowed by {what}")
        self.allow = [entry for entry in self.allow if entry not in self.off]
