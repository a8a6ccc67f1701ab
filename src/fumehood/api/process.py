"""A command that is running in a sandbox."""

import contextlib
import errno
import fcntl
import io
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Literal

import msgspec

from fumehood.api.client import Link
from fumehood.api.hints.context import HintContext
from fumehood.api.hints.excerpt import Excerpt
from fumehood.api.hints.signs import has_signs
from fumehood.errors import FumehoodError, PolicyError, SetupError
from fumehood.ipc import messages, wire
from fumehood.model import Result
from fumehood.policy.units import parse_duration

Stream = Literal["stdout", "stderr"]
NAMES: dict[int, Stream] = {1: "stdout", 2: "stderr"}
TIOCSWINSZ = 0x5414
READ_LOCK_SECONDS = 0.05  # then a thread that waits for the reading one checks what that one has received


class Process:
    """A command from `Sandbox.start`. It runs whether or not anyone waits, and any thread may use it."""

    def __init__(
        self,
        owner: object,
        link: Link,
        request: messages.Execute,
        context: HintContext,
        stdin: int | None,
        pipes: Sequence[int],
        output: int | None,
    ) -> None:
        assert not pipes or (stdin is not None and request.window is None)
        if request.window is not None:
            pack_window(request.window)
        self.id = request.id
        self.stdin: BinaryIO | None = None
        """With `stdin=True` or a terminal, the command's input."""
        self._owner = owner  # keeps the sandbox from being closed as garbage
        self._link = link
        self._request = request
        self._chunks: list[tuple[Stream, bytes]] = []
        self._context, self._excerpt = context, Excerpt()
        self._output = None if output is None else (output, os.fstat(output).st_size)
        self._streamed = 0
        self._events: deque[messages.Message] = deque()  # with `report_denials`, in place of the chunks
        self._result: Result | None = None
        self._error: FumehoodError | None = None
        self._reading = threading.Lock()
        self._sending = threading.RLock()  # a signal handler may send too
        self._confirmed = not request.confirm
        self._connection = link.take()
        self._connection.send(request, [fd for fd in (stdin, *pipes, output) if fd is not None])
        while not self._confirmed and not self._result:
            self._advance(None)

    def wait(self, timeout: float | str | None = None) -> Result:
        """Waits for the result, or raises TimeoutError after `timeout` and leaves the command running."""
        deadline = None if timeout is None else time.monotonic() + seconds(timeout)
        while self._result is None:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            self._advance(left)
            if not self._request.capture:
                self._chunks.clear()
            if left == 0 and self._result is None:
                raise TimeoutError(f"{self.id} is still running")
        return self._result

    def poll(self) -> Result | None:
        """Returns the result, or None while the command runs."""
        for _ in range(1024):  # bounded, as the command may write without end
            if self._result or not self._advance(0):
                break
        return self._result

    def stream(self) -> Iterator[tuple[Stream, bytes]]:
        """Yields ("stdout" or "stderr", bytes) as they come, until the command ends."""
        while True:
            finished = self._result is not None
            yield from self._take_chunks()
            if finished:
                return
            self._advance(None, streaming=True)

    def cancel(self) -> Result:
        """Kills the command and all that it started, and returns its result."""
        self.kill()
        return self.wait()

    def kill(self) -> None:
        """Does what `cancel` does, without waiting for the result."""
        self._control("cancel")

    def send_signal(self, number: int) -> None:
        """Signals the command's process group."""
        if not isinstance(number, int) or not 0 <= number <= 64:
            raise PolicyError(f"{number!r} is not a signal", remedy="use a constant of the signal module")
        self._control("signal", int(number))

    def close_stream(self, name: Stream | Literal["terminal"]) -> None:
        """Stops reading, so that the command's next write there fails as on any closed pipe."""
        numbers = {"stdout": 1, "stderr": 2} | ({"terminal": wire.TERMINAL} if self._request.job else {})
        if not isinstance(name, str) or name not in numbers:
            raise PolicyError(f"{name!r} is not a stream", remedy='pass "stdout" or "stderr"')
        self._control("close", numbers[name])

    def resize(self, rows: int, columns: int) -> None:
        """Sets the size of the command's terminal."""
        size = pack_window((rows, columns))
        if self._request.window and self.stdin and not self.stdin.closed:
            fcntl.ioctl(self.stdin, TIOCSWINSZ, size)

    def next_event(self, timeout: float | None) -> tuple[Any, ...] | None:
        """For `Handle.execute` with `report_denials`: the next event, if one comes.

        That is ("output", stream, data), ("denied", denial), ("stopped", signal) or ("finished", exit code).
        """
        if not self._events and not self._result:
            self._advance(timeout)
        if self._events:
            event = self._events.popleft()
            return event.__struct_config__.tag, *msgspec.structs.astuple(event)
        return ("finished", self._result.exit_code) if self._result else None

    def _require_owner(self) -> None:
        """A forked child shares the socket, and would take the parent's answers from it."""
        if self._link.owner != os.getpid():
            raise SetupError("a command belongs to the process that started it", "start one after the fork")

    def _control(self, verb: str, number: int = 0) -> None:
        self._require_owner()
        with self._sending:
            if self._result is None and self._error is None:
                self._connection.send(messages.Control(self._request.sandbox, self.id, verb, number))

    def _take_chunks(self) -> Iterator[tuple[Stream, bytes]]:
        while self._streamed < len(self._chunks):
            if self._request.capture:
                self._streamed += 1
                yield self._chunks[self._streamed - 1]
            else:
                yield self._chunks.pop(0)

    def _advance(self, timeout: float | None, streaming: bool = False) -> bool:
        """Reads from the supervisor once. False if nothing came in time."""
        self._require_owner()
        if not self._reading.acquire(
            timeout=READ_LOCK_SECONDS if timeout is None else min(timeout, READ_LOCK_SECONDS)
        ):
            return False
        try:
            if self._error:
                raise self._error
            if self._result or (streaming and self._streamed < len(self._chunks)):  # another thread read it
                return True
            if timeout is not None and not self._connection.is_readable(timeout):
                return False
            self._connection.fill()
            while self._result is None and (answer := self._connection.pop()):
                self._accept(*answer)
            return True
        except FumehoodError as error:
            self._error = error
            self._connection.close()
            raise
        finally:
            self._reading.release()

    def _accept(self, answer: messages.Message, fds: list[int]) -> None:
        if isinstance(answer, messages.Output):
            self._excerpt.add(1 if self._request.window else answer.stream, answer.data)
            last = self._events[-1] if self._events else None
            if not self._request.report_denials:
                self._chunks.append((NAMES[answer.stream], answer.data))
            elif isinstance(last, messages.Output) and last.stream == answer.stream:
                last.data += answer.data  # a terminal gives its output in small pieces
            else:
                self._events.append(answer)
        elif isinstance(answer, messages.Denied | messages.Stopped):
            self._events.append(answer)
        elif isinstance(answer, messages.Done):
            self._confirmed = True
            if fds:
                self.stdin = TerminalInput(fds[0], "wb")
        elif isinstance(answer, messages.Finished):
            result = answer.result
            add_hints(result, self._request, self._context, self._excerpt, self._output)
            if self._chunks and self._request.capture:
                out, err = (
                    b"".join(data for name, data in self._chunks if name == n) for n in NAMES.values()
                )
                result = msgspec.structs.replace(result, stdout_bytes=out, stderr_bytes=err)
            with self._sending:
                self._result = result
            self._link.give_back(self._connection)


def add_hints(
    result: Result,
    request: messages.Execute,
    context: HintContext,
    excerpt: Excerpt,
    output: tuple[int, int] | None,
) -> None:
    """`output` is the descriptor of a file that the command wrote to, and its size before."""
    if result.status not in ("exited", "signaled"):
        return
    if output and result.exit_code:
        excerpt.add_file(1, *output)
    if result.exit_code or has_signs(
        request.argv, excerpt.of(1) + excerpt.of(2), context.environ, context.plan.env
    ):
        with contextlib.suppress(Exception):  # a fault in the search must not cost the caller its result
            from fumehood.api.hints.search import search

            result.warnings.extend(search(context, result, request, excerpt))


class TerminalInput(io.FileIO):
    """Writes all, as to a pipe. The descriptor cannot block, because the supervisor reads from it too."""

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        poll = select.poll()
        poll.register(self, select.POLLOUT)
        while rest := rest[super().write(rest) or 0 :]:
            if poll.poll()[0][1] != select.POLLOUT:
                raise OSError(errno.EPIPE, os.strerror(errno.EPIPE))
        return len(whole)


def wait_or_kill(process: Process) -> Result:
    try:
        return process.wait()
    except BaseException:  # such as Ctrl-C
        with contextlib.suppress(FumehoodError):
            process.kill()
        raise


def seconds(timeout: float | str) -> float:
    """A deadline that has passed is no mistake, so a number may be zero or less."""
    return timeout if isinstance(timeout, int | float) and timeout <= 0 else parse_duration(timeout, least=0)


def pack_window(size: tuple[int, int]) -> bytes:
    try:
        return struct.pack("4H", *size, 0, 0)
    except (struct.error, TypeError):
        raise PolicyError(f"{size!r} is not a terminal's size", "give rows and columns: (24, 80)") from None


def pipe_holding(data: bytes) -> int:
    """The reading end of a pipe that gives `data`, and then ends."""
    theirs, ours = os.pipe()

    def write_rest(rest: memoryview) -> None:
        os.set_blocking(ours, True)
        with contextlib.suppress(BrokenPipeError), open(ours, "wb", buffering=0) as pipe:
            while rest:  # until the command closes its input
                rest = rest[pipe.write(rest) :]

    os.set_blocking(ours, False)
    if rest := memoryview(data)[os.write(ours, data) :]:
        threading.Thread(target=write_rest, args=(rest,), daemon=True).start()
    else:
        os.close(ours)
    return theirs
