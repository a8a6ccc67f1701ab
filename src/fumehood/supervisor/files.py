"""`read_file` and `write_file`: init opens the file, and the caller gets the descriptor."""

import errno
import os

from fumehood.ipc import messages
from fumehood.model import Denial
from fumehood.supervisor.box import Box
from fumehood.supervisor.channel import Channel

REFUSALS = {errno.EACCES: "not_granted", errno.EPERM: "not_granted", errno.EROFS: "read_only"}


def open_file(box: Box, request: messages.OpenFile, caller: Channel) -> None:
    def answer(code: int, fds: list[int]) -> None:
        if box.ended:
            caller.send(messages.Failure("SetupError", f"sandbox {box.id} has ended", "start a new sandbox"))
        elif code in REFUSALS:
            action, flag = ("file:write", "--write") if request.writing else ("file:read", "--read")
            path = request.path.decode(errors="replace")
            remedy = f"use a path that the policy grants and does not hide or protect, or add {flag}"
            denial = Denial(action, path, REFUSALS[code], None, f"{path}: {os.strerror(code)}", remedy)
            box.deny(denial)
            caller.send(messages.Failure("DeniedError", denial.reason, remedy))
        else:
            caller.send(messages.Done(code), [fds.pop()] if fds else [])

    box.require_running()
    box.ask_init(answer, "open", request.path, request.writing)
