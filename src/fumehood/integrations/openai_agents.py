"""Runs the OpenAI Agents SDK's shell calls in a sandbox: `ShellTool(executor=ShellExecutor(box))`."""

import contextlib
import logging

from fumehood.api.async_sandbox import AsyncProcess, AsyncSandbox
from fumehood.api.parameters import Duration
from fumehood.api.sandbox import Sandbox
from fumehood.errors import FumehoodError, PolicyError, missing_extra
from fumehood.integrations.feedback import LIMITS, REFUSED, explain
from fumehood.model import Result, format_limit
from fumehood.policy.units import parse_duration

try:
    from agents import ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult
except ImportError as error:
    raise missing_extra(f"cannot load the OpenAI Agents SDK ({error})", "openai-agents") from None

__all__ = ["ShellExecutor"]

GAP = "\n[... output left out ...]\n"
UNAVAILABLE = "The sandbox could not run this, and may have ended. Tell the user."


class ShellExecutor:
    """Runs each command of a call with bash, in order, in a sandbox that the caller starts and closes.

    The model may ask for less than `timeout` (for each command) and `max_output` (characters, for
    each call), but never for more. The policy's own timeout holds as well.
    """

    def __init__(
        self, sandbox: Sandbox | AsyncSandbox, *, timeout: Duration = "10m", max_output: int = 30_000
    ) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise PolicyError(
                f"ShellExecutor needs a sandbox, not a {type(sandbox).__name__}",
                remedy="pass a fumehood.Sandbox or a fumehood.AsyncSandbox",
            )
        if type(max_output) is not int or max_output < 1:
            raise PolicyError(f"max_output cannot be {max_output!r}", remedy="give a number of characters")
        self._sandbox, self._timeout, self._max_output = sandbox, parse_duration(timeout), max_output

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        timeout = self._timeout
        if action.timeout_ms and action.timeout_ms < timeout * 1000:
            timeout = action.timeout_ms / 1000
        room = min(self._max_output, max(action.max_output_length or self._max_output, 0))
        outputs = []
        for done, command in enumerate(action.commands):
            output = await self._answer(command, timeout, room // (len(action.commands) - done))
            room -= len(output.stdout) + len(output.stderr)
            outputs.append(output)
        return ShellResult(outputs)

    async def _answer(self, command: str, timeout: float, room: int) -> ShellCommandOutput:
        stdout = stderr = ""
        outcome = ShellCallOutcome("exit", REFUSED)
        try:
            result, too_slow = await self._run(["bash", "-c", "--", command], timeout)
        except PolicyError as error:  # about the command's own text
            note = error.message
        except FumehoodError as error:  # may name host paths, so it is for the user alone
            logging.getLogger("fumehood").warning("a shell call was not run: %s", error)
            note = UNAVAILABLE
        else:
            stdout, stderr, note = result.stdout, result.stderr, explain(result)
            outcome = ShellCallOutcome("exit", result.exit_code)
            if too_slow:
                note += "\n" + LIMITS["timeout"].format(format_limit("timeout", timeout))
            if too_slow or result.status == "timeout":
                outcome = ShellCallOutcome("timeout")
        return ShellCommandOutput(*fit(stdout, stderr, note, room), outcome, command)

    async def _run(self, argv: list[str], timeout: float) -> tuple[Result, bool]:
        # A timeout given to `start` would replace the policy's, so this one is kept out here.
        box = self._sandbox
        process = await box.start(argv) if isinstance(box, AsyncSandbox) else AsyncProcess(box.start(argv))
        try:
            return await process.wait(timeout), False
        except TimeoutError:
            result = await process.cancel()
            return result, result.status == "cancelled"
        except BaseException:
            with contextlib.suppress(FumehoodError):
                await process.cancel()
            raise


def fit(stdout: str, stderr: str, note: str, room: int) -> tuple[str, str]:
    """Both streams and the note within `room`. The SDK would cut from the end, and lose the note first."""
    note = (f"\n{note}" if note and stderr else note)[:room]
    room -= len(note)
    stderr = shorten(stderr, max(room // 2, room - len(stdout)))
    return shorten(stdout, room - len(stderr)), stderr + note


def shorten(text: str, room: int) -> str:
    """Keeps both ends: a build says what it does first, and why it failed last."""
    if len(text) <= room:
        return text
    half = (room - len(GAP)) // 2
    return text[:half] + GAP + text[-half:] if half > 0 else text[:room]
