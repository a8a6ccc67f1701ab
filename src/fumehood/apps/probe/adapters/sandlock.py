"""sandlock, through its Python SDK. It refuses ptrace by default. With no network, no port is granted."""

import math

from fumehood.apps.probe.adapters import peer
from fumehood.apps.probe.runtime import Invocation


class Sandlock(peer.PythonLibrary):
    name = package = "sandlock"
    install = "pip install sandlock (it needs Linux 6.12 or later)"
    # Not "service": the SDK has HTTP rules, but no way to add a credential to a request.
    supports = frozenset(
        {"timeout", "memory", "processes", "cpus", "cancel", "read_only", "read", "hide"}
        | {"network.disabled", "network.proxy", "network.unmanaged", "cause", "capabilities"}
    )

    def settings(self, request: Invocation) -> dict[str, object]:
        """The arguments of `sandlock.Sandbox`."""
        system = peer.existing("/usr", "/lib", "/lib64", "/bin", "/sbin", "/etc", "/proc", "/dev")
        unmanaged = request.network == "unmanaged"
        return {
            "fs_readable": [*system, *request.read, request.workspace],
            "fs_writable": peer.writable(request),
            "fs_denied": peer.in_workspace(request, request.hide),
            "cwd": request.workspace,
            "net_allow": ["*:*", "udp://*:*"] if unmanaged else request.allow,
            "net_allow_bind": ["*"] if unmanaged else [],
            "max_memory": request.memory,
            "max_processes": request.processes,
            "max_cpu": math.ceil(request.cpus * 100) if request.cpus and request.cpus <= 1 else None,
            "no_coredump": True,
            "clean_env": True,
            "env": peer.clean_environment(request, peer.temporary(request)),
        }
