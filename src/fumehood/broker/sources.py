"""Where a secret comes from: a variable, a file or a command. Nothing here knows what it is used for."""

import asyncio
import contextlib
import os
import signal
import stat
import subprocess
import time
from collections.abc import Mapping

from fumehood.errors import SetupError
from fumehood.kernel.pidfd import pidfd_open
from fumehood.policy.outside import Outside
from fumehood.policy.services import Secret

MAX_SECRET = 16 * 1024  # more than servers take in one header
COMMAND_SECONDS = 60  # time to unlock a password manager
PAUSE_SECONDS = 1.0  # between re-reads, because the workload can provoke them
REMEMBERED = 8


class Source:
    """A value that can be read again. One read runs at a time, and all who wait share its outcome."""

    def __init__(self, what: str) -> None:
        self.what = what  # names it in errors, which the workload may see: so no host paths
        self.value = b""
        self.recent: tuple[bytes, ...] = ()
        self.renew_at = self.expires_at = self.not_before = 0.0
        self.failure: SetupError | None = None
        self.lock = asyncio.Lock()

    async def read(self) -> tuple[bytes, float]:
        """The value, and the seconds that it lasts."""
        raise NotImplementedError

    def known(self) -> tuple[bytes, ...]:
        """Every secret that this has lately handled."""
        return self.recent

    def expire(self) -> None:
        self.renew_at = min(self.renew_at, now())

    async def get(self) -> bytes:
        if now() >= self.renew_at:
            async with self.lock:
                if now() >= max(self.renew_at, self.not_before):
                    await self.renew()
            if self.failure and now() >= self.expires_at:
                raise SetupError(self.failure.message, self.failure.remedy)
        return self.value

    async def renew(self) -> None:
        started, first = now(), not self.value
        try:
            value, seconds = await self.read()
            self.value, self.failure = self.checked(value), None
        except SetupError as error:
            self.failure = error
        else:
            self.recent = remember(self.recent, self.value)
            self.expires_at = started + seconds
            self.renew_at = self.expires_at - min(60, seconds / 2)
        if self.failure or not first:
            self.not_before = now() + PAUSE_SECONDS
            if not self.failure:
                self.not_before = min(self.not_before, self.renew_at)

    def checked(self, raw: bytes) -> bytes:
        value = raw.removeprefix(b"\xef\xbb\xbf").strip()
        if len(raw) > MAX_SECRET:
            raise self.error(f"is longer than {MAX_SECRET // 1024} KiB", "give it the secret alone")
        if not value:
            raise self.error("is empty", "give it the secret")
        if any(byte < 0x20 or byte == 0x7F for byte in value):
            raise self.error(
                "has several lines or a control character", "give it the secret alone, as one line of UTF-8"
            )
        return value

    def error(self, problem: str, remedy: str) -> SetupError:
        return SetupError(f"{self.what} {problem}", remedy)


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # tokens age while a laptop sleeps


def remember(recent: tuple[bytes, ...], value: bytes) -> tuple[bytes, ...]:
    return (value, *(old for old in recent if old != value))[:REMEMBERED]


class Variable(Source):
    def __init__(self, key: str, name: str, environ: Mapping[str, str]) -> None:
        super().__init__(f"{key}: the variable {name}")
        self.name, self.text = name, environ.get(name)

    async def read(self) -> tuple[bytes, float]:
        if self.text is None:
            raise self.error("is not set", f"export {self.name} where Fumehood is started")
        return os.fsencode(self.text), float("inf")


class File(Source):
    def __init__(self, key: str, path: str) -> None:
        super().__init__(f"{key}: the file")
        self.path = path

    async def read(self) -> tuple[bytes, float]:
        try:
            return read_file(self.path, MAX_SECRET + 1), float("inf")
        except OSError as error:
            remedy = "put the secret in that file, or correct the path"
            raise self.error(f"cannot be read: {error.strerror}", remedy) from None


def read_file(path: str, most: int) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # a pipe must not stall every sandbox
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(0, "it is not an ordinary file")
        with open(fd, "rb", closefd=False) as file:
            return file.read(most)
    finally:
        os.close(fd)


class Command(Source):
    def __init__(self, key: str, argv: tuple[str, ...], folder: str, environ: Mapping[str, str]) -> None:
        super().__init__(f"{key}: the command {os.path.basename(argv[0])}")
        outside = Outside(environ)
        self.argv, self.folder, self.environ = argv, folder, outside.variables()
        self.arguments, self.cwd = outside.place(argv[1:], folder)
        self.program: str | None = None  # found once, before the workload can put another in its way

    def find(self) -> str:
        """The very search that planning.trusted has checked: it must not end anywhere else."""
        name = self.argv[0]
        for place in [""] if "/" in name else self.environ.get("PATH", os.defpath).split(":"):
            with contextlib.suppress(OSError):
                mode = os.stat(path := os.path.join(self.folder, place, name)).st_mode
                if stat.S_ISREG(mode) and mode & stat.S_IXUSR:
                    return path
        raise self.error("was not found, or is not executable", "install it, or give its full path")

    async def read(self) -> tuple[bytes, float]:
        self.program = self.program or self.find()
        remedy = "run it yourself to see why: its output is never shown, since it may hold the secret"
        try:
            async with asyncio.timeout(COMMAND_SECONDS):
                status, output = await self.run(self.program)
        except TimeoutError:
            raise self.error(f"did not finish in {COMMAND_SECONDS} s", remedy) from None
        except OSError as error:
            raise self.error(f"cannot start: {error.strerror}", "check that it runs in a shell") from None
        if status and len(output) <= MAX_SECRET:
            raise self.error(f"failed with status {status if status > 0 else 128 - status}", remedy)
        return output, float("inf")

    async def run(self, program: str) -> tuple[int, bytes]:
        """The event loop's own subprocesses would take over SIGCHLD, and there are other children."""
        loop, stirred, output = asyncio.get_running_loop(), asyncio.Event(), b""
        with contextlib.ExitStack() as stack:
            child = subprocess.Popen(
                [program, *self.arguments],
                cwd=self.cwd,
                env=self.environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.enter_context(child)  # reaps it
            stack.callback(stop, child)
            assert child.stdout
            pipe, pidfd = child.stdout.fileno(), pidfd_open(child.pid)
            stack.callback(os.close, pidfd)
            os.set_blocking(pipe, False)
            for fd in (pipe, pidfd):
                loop.add_reader(fd, stirred.set)
                stack.callback(loop.remove_reader, fd)
            # Its exit ends the wait, and not the pipe's end: it may have started an agent that stays.
            while child.returncode is None and len(output) <= MAX_SECRET:
                await stirred.wait()
                stirred.clear()
                child.poll()
                with contextlib.suppress(BlockingIOError):
                    output += (data := os.read(pipe, MAX_SECRET + 1))
                    if not data:
                        loop.remove_reader(pipe)
        return child.returncode, output


def stop(child: "subprocess.Popen[bytes]") -> None:
    if child.returncode is None:  # not reaped, so the group's number is still its own
        os.killpg(child.pid, signal.SIGKILL)


def source_of(key: str, secret: Secret, environ: Mapping[str, str]) -> Source:
    """`key` is the secret's place in the policy."""
    if secret.env:
        return Variable(key, secret.env, environ)
    if secret.file:
        return File(key, secret.file)
    assert secret.command
    return Command(key, secret.command, secret.folder, environ)
