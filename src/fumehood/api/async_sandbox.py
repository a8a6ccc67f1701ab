"""`Sandbox` for asyncio. A running command takes no thread, so any number can be awaited at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import Future
from typing import Any, Self, Unpack

from fumehood.api.async_files import AsyncFiles
from fumehood.api.handle import STOP_SECONDS, Handle
from fumehood.api.options import RunOptions, takes_run_options
from fumehood.api.parameters import Command, Duration, Path
from fumehood.api.process import Process, Stream, seconds
from fumehood.api.sandbox import Sandbox
from fumehood.api.snapshots import Snapshot
from fumehood.authority.pending import WaitingCall
from fumehood.authority.responder import OnAsk, OnAskResult, awaited
from fumehood.errors import FumehoodError, SetupError
from fumehood.model import Event, Result
from fumehood.policy import Policy


class AsyncProcess:
    """A `Process` for asyncio, from `AsyncSandbox.start`."""

    def __init__(self, process: Process) -> None:
        self.id = process.id
        self.stdin = process.stdin
        self.send_signal = process.send_signal
        self.close_stream = process.close_stream
        self.resize = process.resize
        self._process = process
        self._turn = asyncio.Lock()  # a loop takes one reader for a descriptor
        self._reads = 0

    async def wait(self, timeout: Duration | None = None) -> Result:
        """Waits for the result. A timeout or a cancelled task leaves the command running."""
        async with asyncio.timeout(None if timeout is None else seconds(timeout)):
            while self._process._result is None:
                await self._advance()
                if not self._process._request.capture:
                    self._process._chunks.clear()
        return self._process._result

    async def stream(self) -> AsyncIterator[tuple[Stream, bytes]]:
        """Yields ("stdout" or "stderr", bytes) as they come, until the command ends."""
        while True:
            finished = self._process._result is not None
            for chunk in self._process._take_chunks():
                yield chunk
            if finished:
                return
            await self._advance()

    def poll(self) -> Result | None:
        """Returns the result, or None while the command runs."""
        if self._turn.locked():
            return self._process._result
        self._reads += 1
        return self._process.poll()

    async def cancel(self) -> Result:
        """Kills the command and all that it started, and returns its result."""
        self._process.kill()
        return await self.wait()

    async def _advance(self) -> None:
        seen = self._reads
        async with self._turn:
            if seen != self._reads:  # another task has read meanwhile, so there is something to look at
                return
            while not self._process._advance(0):
                loop, readable = asyncio.get_running_loop(), asyncio.Event()
                fd = self._process._connection.sock.fileno()
                loop.add_reader(fd, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(fd)
            self._reads += 1
            await asyncio.sleep(0)


async def await_or_kill(process: Process) -> Result:
    try:
        return await AsyncProcess(process).wait()
    except BaseException:
        with contextlib.suppress(FumehoodError):
            process.kill()
        raise


def on_this_loop(on_ask: OnAsk, asking: set[Future[OnAskResult]]) -> OnAsk:
    """A coroutine runs on the caller's loop. A plain function stays on its question's thread."""
    loop = asyncio.get_running_loop()

    def ask(request: WaitingCall) -> OnAskResult:
        verdict = on_ask(request)
        if not isinstance(verdict, Awaitable):
            return verdict
        future = asyncio.run_coroutine_threadsafe(awaited(verdict), loop)
        asking.add(future)
        future.add_done_callback(asking.discard)
        return future.result()

    return ask


class AsyncSandbox(AsyncFiles):
    """A `Sandbox` for asyncio, with the same arguments. It starts on `async with`."""

    def __init__(
        self,
        policy: Policy | Path | None = None,
        workspace: Path | None = None,
        *,
        on_ask: OnAsk | None = None,
        **options: Any,
    ) -> None:
        self._make = lambda on_ask: Sandbox(policy, workspace, on_ask=on_ask, **options)
        self._on_ask = on_ask
        self._asking: set[Future[OnAskResult]] = set()
        self._started: Sandbox | None = None

    @classmethod
    def from_handle(cls, handle: Handle) -> Self:
        """For Fumehood's own front ends, like `Sandbox.from_handle`."""
        box = cls()
        box._make = lambda on_ask: Sandbox.from_handle(handle)
        return box

    @classmethod
    def attach(cls, name_or_id: str) -> Self:
        """Joins a running sandbox on `async with`, as `Sandbox.attach` does."""
        box = cls()
        box._make = lambda on_ask: Sandbox.attach(name_or_id)
        return box

    @property
    def _box(self) -> Sandbox:
        if self._started is None:
            raise SetupError("this AsyncSandbox has not started", remedy="use it in `async with`")
        return self._started

    @property
    def id(self) -> str:
        """The sandbox's ID."""
        return self._box.id

    @property
    def name(self) -> str | None:
        """Its name, or None."""
        return self._box.name

    @property
    def workspace(self) -> str:
        """Where commands start, as a path inside."""
        return self._box.workspace

    async def __aenter__(self) -> Self:
        on_ask = on_this_loop(self._on_ask, self._asking) if callable(self._on_ask) else self._on_ask
        # If this is cancelled, nothing refers to the sandbox that the thread makes, and so it closes.
        self._started = await asyncio.to_thread(self._make, on_ask)
        return self

    async def __aexit__(self, error: object = None, *_: object) -> None:
        try:
            if error is not None:
                await asyncio.shield(asyncio.to_thread(self._box.handle.close, at_once=True))
        finally:
            await self.close()

    async def close(self) -> None:
        """Ends the sandbox, unless it is attached or detached, as `Sandbox.close` does."""
        try:
            if self._started:
                await asyncio.shield(asyncio.to_thread(self._started.close))
        finally:
            for future in list(self._asking):
                future.cancel()

    async def detach(self) -> None:
        """Lets a sandbox that has a name outlive this program, as `Sandbox.detach` does."""
        await asyncio.to_thread(self._box.detach)

    async def stop(self, timeout: Duration = STOP_SECONDS) -> None:
        """Ends the sandbox, even an attached one, as `Sandbox.stop` does."""
        await asyncio.shield(asyncio.to_thread(self._box.stop, timeout))

    @takes_run_options
    async def run(self, command: Command, **options: Unpack[RunOptions]) -> Result:
        """Runs a command to its end. Cancelling the task kills the command."""
        return await await_or_kill(self._box.handle.execute(command, options))

    async def start(self, command: Command, **options: Any) -> AsyncProcess:
        """Starts a command as `Sandbox.start` does. Cancelling the task meanwhile kills the command."""

        def kill(started: asyncio.Future[Process]) -> None:
            with contextlib.suppress(FumehoodError, asyncio.CancelledError):
                started.result().kill()

        starting = asyncio.ensure_future(asyncio.to_thread(self._box.start, command, **options))
        try:
            return AsyncProcess(await asyncio.shield(starting))
        except asyncio.CancelledError:
            starting.add_done_callback(kill)
            raise

    async def snapshot(self, *, keep: bool = False) -> Snapshot:
        """Saves its files, as `Sandbox.snapshot` does."""
        return await asyncio.to_thread(self._box.snapshot, keep=keep)

    async def restore(self, snapshot: Snapshot | str, *, share: bool = False) -> None:
        """Ends its processes and goes back, as `Sandbox.restore` does."""
        await asyncio.to_thread(self._box.restore, snapshot, share=share)

    def fork(self, *, share: bool = False, name: str | None = None) -> "AsyncSandbox":
        """Another sandbox, as from `Sandbox.fork`. It takes this one's files on `async with`."""
        from fumehood.api.forking import fork

        handle, other = self._box.handle, AsyncSandbox(on_ask=self._on_ask)
        other._make = lambda on_ask: Sandbox.from_handle(fork(handle, share=share, name=name, on_ask=on_ask))
        return other

    async def attest(self) -> dict[str, Any]:
        """Returns the confinement that was read back from the kernel before the first command."""
        return self._box.attest()

    async def allow(self, *hosts: str) -> list[str]:
        """Adds entries to `network.allow`, as `Sandbox.allow` does."""
        return await asyncio.to_thread(self._box.allow, *hosts)

    async def publish(self, *ports: int) -> None:
        """Opens ports on the host's loopback, as `Sandbox.publish` does."""
        await asyncio.to_thread(self._box.publish, *ports)

    async def update_rules(self, policy: Policy | Path) -> None:
        """Replaces the rules and the allow-list in one step, as `Sandbox.update_rules` does."""
        await asyncio.to_thread(self._box.update_rules, policy)

    async def events(self) -> list[Event]:
        """Returns the events of the audit log so far."""
        return await asyncio.to_thread(self._box.events)
