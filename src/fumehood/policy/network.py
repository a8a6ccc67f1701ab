"""`[network]`: the mode, and what the proxy mode lets through."""

from typing import Literal, get_args

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.reader import ListOf, MapOf, Table, one_of, path, shown, text
from fumehood.protocols.hosts import canonical_host, host_pattern, is_ip, join_host_port, without_scheme

NetworkMode = Literal["disabled", "proxy", "unmanaged"]
Unlisted = Literal["deny", "ask"]
UNLISTED = "network.unlisted"  # stands for the rule in a decision that this key made


class Network(msgspec.Struct, frozen=True):
    """`mode` is the one in effect, whether stated or implied."""

    #: `unmanaged` is the host's network; default: "proxy" if another key needs it, else "disabled"
    mode: NetworkMode = "disabled"
    allow: tuple[str, ...] = ()  #: hosts to pass through unread, such as `"*.example.com:443"`
    resolve: dict[str, str] = {}  #: the address to dial for each name; allows nothing
    private: tuple[str, ...] = ()  #: names that may resolve to a private address; allows nothing
    ca_file: str | None = None  #: more root certificates for servers, as PEM
    publish: tuple[int, ...] = ()  #: ports to open on the host's loopback
    unlisted: Unlisted = "deny"  #: `ask` makes a host that the policy does not name a question for you
    mode_is_stated: bool = False
    from_image: tuple[str, ...] = ()  # the presets that take hosts from the image, once it is known
    image_hosts: dict[str, tuple[str, ...]] = {}  # what each of them has added to `allow`

    @property
    def stated_hosts(self) -> tuple[str, ...]:
        added = {host for hosts in self.image_hosts.values() for host in hosts}
        return tuple(host for host in self.allow if host not in added) if added else self.allow


def allow_entry(value: object) -> str:
    """Checks one entry of network.allow, and gives its canonical text."""
    entry = text(value)
    remedy = 'write a host with an optional port: "example.com", "*.example.com:443", "[2001:db8::1]:22"'
    if "/" in entry or "@" in entry:  # not shown, since a URL may hold a password
        raise PolicyError("expected a host, found a URL with a path or a user, or an address range", remedy)
    try:
        host, port = host_pattern(entry)
        name = host.removeprefix("*.")
        if "*" in name or isinstance(port, str):
            remedy += '; for a wider pattern, write a rule with action = "net:connect"'
            raise ValueError("only a leading *. is a wildcard here")
        if name != host and is_ip(canonical_host(name)):
            raise ValueError("an address has no subdomains")
    except ValueError as error:
        raise PolicyError(f"{shown(entry)} is not a host: {error}", remedy) from None
    return join_host_port(host, port)


def _name(value: object) -> str:
    given = text(value)
    try:
        host = canonical_host(given)
    except ValueError:
        host = ""
    if not host or "*" in host or is_ip(host) or host == "localhost":
        raise PolicyError(
            f"{shown(given)} is not the name of another host",
            'write one whole name, such as "api.example.com", with no port',
        )
    return host


def _address(value: object) -> str:
    import ipaddress

    given = text(value)
    try:
        address = ipaddress.ip_address(given[1:-1] if given[:1] + given[-1:] == "[]" else given)
    except ValueError:
        address = None
    if address is None or "%" in given:
        raise PolicyError(
            f"{shown(given)} is not an IP address", 'write one such as "10.0.0.5", with no port'
        )
    return str(getattr(address, "ipv4_mapped", None) or address)


def _port(value: object) -> int:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 6:
        value = int(value)
    if type(value) is not int or not 0 < value < 65536:
        raise PolicyError("not a port", "write one number from 1 to 65535; it is the same inside and outside")
    return value


NETWORK = Table(
    Network,
    {
        "mode": one_of(*get_args(NetworkMode)),
        "allow": ListOf(lambda value: allow_entry(without_scheme(text(value)))),
        "resolve": MapOf(_name, _address),
        "private": ListOf(_name),
        "ca_file": path,
        "publish": ListOf(_port),
        "unlisted": one_of(*get_args(Unlisted)),
    },
)
