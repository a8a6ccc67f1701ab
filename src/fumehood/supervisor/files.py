"""A caller's requests for a sandbox's files."""

import errno
import os

from fumehood.errors import SetupError
from fumehood.ipc import messages
from fumehood.model import Denial
from fumehood.supervisor import admission
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.sandbox import RunningSandbox

REFUSALS = {errno.EACCES: "not_granted", errno.EPERM: "not_granted", errno.EROFS: "read_only"}


def serve(
    sandbox: RunningSandbox, request: messages.OpenFile | messages.UseFiles, caller: Channel, fds: list[int]
) -> None:
    admission.admit("another open file", admission.COMMAND)
    if isinstance(request, messages.OpenFile):
        open_file(sandbox, request, caller)


def open_file(sandbox: RunningSandbox, request: messages.OpenFile, caller: Channel) -> None:
    """For `read_file` and `write_file`. The caller gets the descriptor."""

    def answer(code: int, fds: list[int]) -> None:
        if code == errno.ESRCH and sandbox.lifecycle.reason:
            ended = SetupError(f"sandbox {sandbox.id} has ended", "start a new sandbox")
            caller.send(messages.Failure.of(ended))
        elif code in REFUSALS:
            action, flag = ("file:write", "--write") if request.writing else ("file:read", "--read")
            path = request.path.decode(errors="replace")
            remedy = f"use a path that the policy grants and does not hide or protect, or add {flag}"
            denial = Denial(action, path, REFUSALS[code], None, f"{path}: {os.strerror(code)}", remedy)
            sandbox.denials.record(denial)
            caller.send(messages.Failure("DeniedError", denial.reason, remedy))
        else:
            caller.send(messages.Done(code), [fds.pop()] if fds else [])

    sandbox.require_running()
    sandbox.isolation.open(request.path, request.writing, answer)
