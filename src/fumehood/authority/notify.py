"""Runs a policy's `notify` command outside the sandbox. Nothing that it prints or returns is an answer."""

import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from fumehood.kernel.libc import prctl
from fumehood.kernel.memfd import memfd_create
from fumehood.policy.outside import Outside

GRACE = 10.0  # seconds that it may outlast its question, so that a quick answer loses no message
PR_SET_PDEATHSIG = 1


def notify(
    argv: Sequence[str], folder: str, environ: Mapping[str, str], request: bytes, over: threading.Event
) -> list[str]:
    """Blocks until the command is reaped, so it needs a thread. Gives what went wrong, naming no path."""
    outside = Outside(environ)
    variables = outside.variables()
    name = os.path.join(folder, argv[0]) if "/" in argv[0] else argv[0]
    program = shutil.which(name, path=variables.get("PATH", os.defpath))
    if program is None or outside.is_writable(program):
        return ["notify was not found in a place that the sandbox cannot write"]
    arguments, cwd = outside.place(tuple(argv[1:]), folder or "/")
    try:
        # A file and not a pipe: a command that does not read its input must not stall this thread.
        with open(memfd_create("request"), "w+b") as file:
            file.write(request)
            file.seek(0)
            child = subprocess.Popen(
                [program, *arguments],
                cwd=cwd,
                env=variables,
                stdin=file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                # It fires when this thread ends, which is before the child only if the whole process dies.
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )
    except (OSError, ValueError, RuntimeError, subprocess.SubprocessError):
        return ["notify could not be started"]
    while child.poll() is None and not over.wait(0.05):
        pass
    deadline = time.monotonic() + GRACE
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    if child.returncode is None:  # not reaped, so the group's number is still its own
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    return [f"notify failed with status {status if status > 0 else 128 - status}"] if status else []
