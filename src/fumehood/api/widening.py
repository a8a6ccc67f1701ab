"""Gives a running sandbox more hosts and ports."""

from collections.abc import Sequence

from fumehood.api.handle import Handle
from fumehood.ipc import messages


def widen(handle: Handle, hosts: Sequence[str] = (), ports: Sequence[int] = ()) -> list[str]:
    """All of them or, after an error, none. Gives the warnings."""
    from fumehood.policy.additions import additions

    warnings: list[str] = handle.link.ask(messages.Widen(handle.id, *additions(hosts, ports)))[0].warnings
    return warnings
