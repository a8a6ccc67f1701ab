"""The `fumehood` sandbox type for Inspect AI, which finds this module by its entry point."""

import asyncio
import contextlib
import errno
import logging
import os
from collections.abc import Iterator
from typing import Any, Literal, overload

from fumehood.api.async_sandbox import AsyncSandbox
from fumehood.api.parameters import MAX_READ
from fumehood.errors import (
    DeniedError,
    FileError,
    FumehoodError,
    PolicyError,
    SetupError,
    UnsupportedError,
    install_command,
)
from fumehood.integrations.feedback import REFUSED, explain, with_note
from fumehood.integrations.inspect_compose import NeedsSample
from fumehood.model import Result
from fumehood.policy import Policy

try:
    from inspect_ai.log import transcript
    from inspect_ai.util import (
        ComposeConfig,
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

    from fumehood.integrations.inspect_launching import launch_for
except ImportError as error:
    remedy = f"run: {install_command('inspect-ai')}"  # Inspect shows only an error's text
    raise UnsupportedError(f"cannot load Inspect AI ({error}); {remedy}", remedy) from None

__all__ = ["FumehoodEnvironment"]

Config = SandboxEnvironmentConfigType | None
DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")


@sandboxenv(name="fumehood")
class FumehoodEnvironment(SandboxEnvironment):
    """One sandbox for each sample. The config is a policy file, a Dockerfile or a compose file."""

    def __init__(self, sandbox: AsyncSandbox, policy: Policy) -> None:
        super().__init__()
        self.sandbox = sandbox
        self._policy = policy
        self._users = (
            [] if policy.environment.has_root else ["sandbox"]
        )  # an image's is asked for when needed

    @classmethod
    def config_files(cls) -> list[str]:
        return list(DOCKER_FILES)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> ComposeConfig:
        return ComposeConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Tries a launch, so that a bad policy or host stops the eval before any model is paid for."""
        with contextlib.suppress(NeedsSample):
            sandbox, _ = await start(task_name, config, None)
            await sandbox.close()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox, policy = await start(task_name, config, metadata)
        transcript().info({"sandbox_id": sandbox.id}, source="fumehood")
        return {"default": cls(sandbox, policy)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._check_user(user)
        seconds = min(filter(None, (timeout, self._policy.limits.timeout)), default=None)
        try:
            with inspect_errors(*cmd):
                result = await self.sandbox.run(cmd, timeout=seconds, input=input, env=env, cwd=cwd)
        except PolicyError as error:  # a malformed command is the model's mistake, and it can try again
            return ExecResult(False, REFUSED, "", f"fumehood: {error.message}")
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if result.status == "timeout":
            raise SandboxTimeoutError(explain(result), partial_output(result, most), reason="command")
        if max(len(result.stdout_bytes), len(result.stderr_bytes)) > most:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, partial_output(result, most))
        if result.stdout_truncated or result.stderr_truncated:
            limit = f"{result.limits['output'].value} bytes"
            raise OutputLimitExceededError(limit, partial_output(result, most))
        if result.exit_code == 126 and result.stderr == f"fumehood: {cmd[0]!a}: Permission denied\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        stderr = with_note(result.stderr, explain(result))
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._check_user(user)
        with inspect_errors(file):
            await self.sandbox.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        await self._check_user(user)
        with inspect_errors(file):
            content = await self._read(file)
        return content.decode() if text else content

    async def _read(self, file: str) -> bytes:
        """Looks past the limit first: many samples run at once, and a sparse file costs nothing to make."""
        most = min(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, MAX_READ - 1)
        if not await self.sandbox.read_file(file, offset=most, size=1):
            content = await self.sandbox.read_file(file, size=most + 1)
            if len(content) <= most:  # it may have grown meanwhile
                return content
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)

    async def _check_user(self, user: str | None) -> None:
        if user is None:
            return
        if not self._users:
            self._users = (await self.sandbox.run("id -un; id -u")).stdout.split()
        if user not in self._users:
            raise SandboxUserUnsupportedError(
                f"cannot act as {user!r}: a Fumehood sandbox has one user, with no privileges; leave out user"
            )


async def start(task: str, config: Config, metadata: dict[str, str] | None) -> tuple[AsyncSandbox, Policy]:
    try:
        # If this is cancelled, nothing refers to the handle that the thread makes, and so it closes.
        handle = await asyncio.to_thread(launch_for, task, config, metadata)
    except FumehoodError as error:  # Inspect shows only an error's text, so the remedy goes there too
        raise type(error)(f"{error.message}\n{error.remedy}", error.remedy) from None
    return await AsyncSandbox.from_handle(handle).__aenter__(), handle.policy


def partial_output(result: Result, most: int) -> str:
    return (result.stdout_bytes[:most] + result.stderr_bytes[:most]).decode(errors="replace")


@contextlib.contextmanager
def inspect_errors(*words: str) -> Iterator[None]:
    """Inspect hands an error to the model, and spares the sample, only if it has one of these types."""
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    try:
        yield
    except DeniedError:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), words[0]) from None
    except FileError as error:  # OSError picks the subclass for the code
        raise OSError(error.errno, error.message.removeprefix(f"{words[0]}: "), words[0]) from None
    except SetupError as error:  # may name host paths, so it is for the user alone
        logging.getLogger("fumehood").warning("a sandbox is unavailable: %s", error)
        raise SandboxUnavailableError("The sandbox could not do this, and may have ended.") from error
