"""How the supervisor of a single sandbox begins, which can outlive its caller."""

import os

from fumehood.kernel.pidfd import pidfd_open
from fumehood.supervisor import boot


def main() -> None:
    """The caller reads the supervisor's PID from the socket, and reaps this first process."""
    caller = os.getppid()
    pidfd = pidfd_open(caller)
    # Before the launcher inherits them. `$(fumehood start)` waits for every holder of its pipes.
    os.chdir("/")
    os.dup2(0, 2)
    if pid := os.fork():  # so that it is neither killed with the caller's tree nor left as its zombie
        os.write(3, pid.to_bytes(4))
        os._exit(0)
    boot.main(caller=(caller, pidfd))
