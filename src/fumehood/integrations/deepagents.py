"""A sandbox backend for LangChain's Deep Agents."""

import errno
import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

from fumehood.api.async_sandbox import await_or_kill
from fumehood.api.parameters import Path, as_policy
from fumehood.api.process import Process, wait_or_kill
from fumehood.api.sandbox import Sandbox
from fumehood.errors import DeniedError, FumehoodError, PolicyError, missing_extra
from fumehood.integrations.feedback import REFUSED, command_timeout, explain, with_note
from fumehood.model import Result
from fumehood.policy import Policy

try:
    from deepagents.backends.protocol import (
        DeleteResult,
        EditResult,
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
        GlobResult,
        GrepResult,
        LsResult,
        ReadResult,
        WriteResult,
    )
    from deepagents.backends.sandbox import BaseSandbox
except ImportError as error:
    raise missing_extra(f"cannot load Deep Agents ({error})", "deepagents") from None

__all__ = ["FumehoodBackend"]

FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
}
NOT_UNICODE = "An argument holds a lone surrogate. Send valid Unicode."
IN_FILE_TOOL = ContextVar("in_file_tool", default=False)


def file_tool(method: Callable[..., Any], result: Callable[..., object]) -> Any:
    """The inherited file tools parse what `execute` prints, so a note about a denial would break them.

    They also encode the model's text unchecked, and an exception would end the agent.
    """

    def call(*args: Any, **options: Any) -> Any:
        token = IN_FILE_TOOL.set(True)
        try:
            return method(*args, **options)
        except UnicodeEncodeError:
            return result(error=NOT_UNICODE)
        finally:
            IN_FILE_TOOL.reset(token)

    async def acall(*args: Any, **options: Any) -> Any:
        token = IN_FILE_TOOL.set(True)
        try:
            return await method(*args, **options)
        except UnicodeEncodeError:
            return result(error=NOT_UNICODE)
        finally:
            IN_FILE_TOOL.reset(token)

    return functools.wraps(method)(acall if inspect.iscoroutinefunction(method) else call)


class FumehoodBackend(BaseSandbox):
    """Runs an agent's shell and file tools in one sandbox. The arguments are those of `Sandbox`."""

    ls, als = file_tool(BaseSandbox.ls, LsResult), file_tool(BaseSandbox.als, LsResult)
    read, aread = file_tool(BaseSandbox.read, ReadResult), file_tool(BaseSandbox.aread, ReadResult)
    write, awrite = file_tool(BaseSandbox.write, WriteResult), file_tool(BaseSandbox.awrite, WriteResult)
    edit, aedit = file_tool(BaseSandbox.edit, EditResult), file_tool(BaseSandbox.aedit, EditResult)
    grep, agrep = file_tool(BaseSandbox.grep, GrepResult), file_tool(BaseSandbox.agrep, GrepResult)
    glob, aglob = file_tool(BaseSandbox.glob, GlobResult), file_tool(BaseSandbox.aglob, GlobResult)
    delete = file_tool(BaseSandbox.delete, DeleteResult)  # `adelete` calls it

    def __init__(
        self, policy: Policy | Path | None = None, workspace: Path | None = None, **options: Any
    ) -> None:
        policy = as_policy(policy)
        self._longest = policy.limits.timeout
        self.sandbox = Sandbox(policy, workspace, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.sandbox.close()

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return respond(wait_or_kill(self._start(command, timeout)))
        except PolicyError as error:
            return refuse(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Cancelling the task kills the command."""
        try:
            return respond(await await_or_kill(self._start(command, timeout)))
        except PolicyError as error:
            return refuse(error)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _start(self, command: str, timeout: float | None) -> Process:
        return self.sandbox.start(command, timeout=command_timeout(timeout, self._longest), merge_stderr=True)

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.sandbox.write_file(absolute(path), content)
        except FumehoodError as error:
            return FileUploadResponse(path, error=file_error(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.sandbox.read_file(absolute(path)))
        except FumehoodError as error:
            return FileDownloadResponse(path, error=file_error(error))


def respond(result: Result) -> ExecuteResponse:
    note = "" if IN_FILE_TOOL.get() and result.status == "exited" else explain(result)
    return ExecuteResponse(
        with_note(result.stdout, note), result.exit_code, truncated=result.stdout_truncated
    )


def refuse(error: PolicyError) -> ExecuteResponse:
    """The model wrote something that is no command. It can try again, so the agent goes on."""
    return ExecuteResponse(f"fumehood: {error.message}", REFUSED)


def absolute(path: str) -> str:
    if not path.startswith("/"):
        raise PolicyError("the path is relative", remedy="start it with /")
    return path


def file_error(error: FumehoodError) -> str:
    if isinstance(error, PolicyError):
        return "invalid_path"
    if isinstance(error, DeniedError):
        return "permission_denied"
    if isinstance(error, OSError):
        return FILE_ERRORS.get(error.errno, str(error))
    logging.getLogger("fumehood").warning("a file was not transferred: %s", error)  # may name host paths
    return "the sandbox cannot do this, and may have ended"
