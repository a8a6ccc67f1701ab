"""`fumehood exec NAME -- COMMAND` with no option, which scripts call in loops. It loads very little."""

from __future__ import annotations

import os

from fumehood.api.quick_exec import QuickExec
from fumehood.cli.relay import Relay
from fumehood.errors import FumehoodError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fumehood.model import Denial


def exec_if_plain(argv: list[str]) -> None:
    """Exits with the command's status. Returns if the arguments need the parser."""
    match argv:
        case ["exec", target, "--", program, *arguments] if program and not target.startswith("-"):
            try:
                status = run_plain(target, [program, *arguments])
            except (FumehoodError, OSError, KeyboardInterrupt) as error:
                from fumehood.cli.main import status_after

                status = status_after(argv, error)
            os._exit(status)


def run_plain(target: str, command: list[str]) -> int:
    sandbox, shown = QuickExec(target), list["Denial"]()
    Relay(sandbox, tty=None, capture=False, shown=shown, is_joined=True).relay(command)
    if (result := sandbox.wait()) is None:
        return 0
    from fumehood.cli.run import exit_status, explain_result

    explain_result(result, (), shown)
    return exit_status(result)
