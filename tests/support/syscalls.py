"""What the workload's seccomp rules allow."""

from fumehood.kernel.seccomp import ALLOW
from fumehood.kernel.syscalls import NUMBERS
from fumehood.launch.filters import RULES


def allowed_syscalls():
    """The calls of this machine that the workload may make, with at least some arguments."""
    return sorted({name for rule in RULES if rule.action == ALLOW for name in rule.calls if name in NUMBERS})
