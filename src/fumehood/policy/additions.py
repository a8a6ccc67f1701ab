"""Hosts and ports for a sandbox that already runs. They are read as a policy's own entries are."""

from collections.abc import Sequence

from fumehood.errors import PolicyError
from fumehood.policy.schema import Policy

MAX_ADDED = 64  # at once, since each name is looked up


def additions(hosts: Sequence[object], ports: Sequence[object]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """In canonical form."""
    if not (hosts or ports):
        raise PolicyError("there is nothing to add", 'name a host, such as "example.com", or a port')
    if len(hosts) + len(ports) > MAX_ADDED:
        raise PolicyError(f"more than {MAX_ADDED} hosts and ports at once", "add them in several steps")
    network = Policy.from_dict({"network": {"allow": list(hosts), "publish": list(ports)}}).network
    return network.allow, network.publish
