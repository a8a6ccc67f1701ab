"""The parts of a sandbox's network that it can do without, and whether this host has them."""

import os
from collections.abc import Callable

from fumehood.errors import SetupError
from fumehood.kernel import namespaces
from fumehood.launch.network import MAX_PORTS, Loopback, load_redirect


def _has_redirect() -> bool:
    load_redirect()
    return True


def _has_ipv6() -> bool:
    loopback = Loopback()
    loopback.configure()
    return len(loopback.families) > 1


# Feature: its trial, what it does, what holds without it, and the remedy.
PARTS = {
    "network.nftables": (
        _has_redirect,
        "TCP to any port reaches the gateway",
        f"no nftables NAT: only ports that the policy names at the start work, at most {MAX_PORTS}",
        "run `sudo modprobe -a nf_tables nft_chain_nat nft_redir`, or use a kernel that has them",
    ),
    "network.ipv6": (
        _has_ipv6,
        "sandboxes have IPv6 as well as IPv4",
        "no IPv6: sandboxes have IPv4 alone",
        "if you need it, boot without ipv6.disable=1, and let Fumehood make AF_INET6 sockets",
    ),
}


def network_parts(blocker: SetupError | None) -> list[tuple[str, str, SetupError | None]]:
    """Each feature, what it does, and what is in the way. With a blocker, nothing is tried."""
    return [
        (feature, does, blocker or (None if _passes(trial) else SetupError(without, remedy)))
        for feature, (trial, does, without, remedy) in PARTS.items()
    ]


def _passes(trial: Callable[[], bool]) -> bool:
    """Runs it in a throwaway process, with a network namespace of its own."""
    if (pid := os.fork()) == 0:
        passed = False
        try:
            ids = os.geteuid(), os.getegid()
            namespaces.unshare(namespaces.FLAGS["user"] | namespaces.FLAGS["net"])
            namespaces.map_ids(1000, 1000, *ids)
            passed = trial()
        finally:
            os._exit(0 if passed else 1)
    return os.waitpid(pid, 0)[1] == 0
