"""nono, through nono-py's `sandboxed_exec` and its proxy.

That call records only proxy events. The session log of nono's command line is not measured.
`allow_localhost_port` is left off: it would let plain sockets through, but to that port on any address.
"""

import os

from fumehood.apps.probe.adapters import peer
from fumehood.apps.probe.runtime import Invocation, Observation


class Nono(peer.PythonLibrary):
    name = "nono"
    package = "nono-py"
    install = "pip install nono-py"
    # Its process limit is RLIMIT_NPROC, which does not bind root. Its memory limit is in a separate program.
    supports = frozenset(
        {"timeout", "read_only", "read", "service", "audit", "denials", "capabilities"}
        | {"network.disabled", "network.proxy", "network.unmanaged"}
        | ({"processes"} if os.getuid() else set())
    )

    def run(self, request: Invocation) -> Observation:
        if request.service and any(rule.effect == "deny" for rule in request.service.rules):
            return Observation(refused="nono-py's routes take no rules that deny")
        return super().run(request)

    def settings(self, request: Invocation) -> dict[str, object]:
        # Its stock profile grants /tmp and /run whole, so the paths are listed here instead.
        system = peer.existing("/usr", "/lib", "/lib64", "/bin", "/sbin", "/etc", "/dev/urandom", "/dev/zero")
        # As in that profile, other processes' parts of /proc are left out.
        system += peer.existing("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg")
        return {
            "read": [*system, *request.read, request.workspace],
            "write": peer.writable(request),
            "env": peer.clean_environment(request, peer.temporary(request)),
        }
