"""Runs the application until a signal, and then shuts it down in order."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from fumehood.apps.service.live import Live

MAX_HEAD = 16 << 10
THREADS = 32  # more than file transfers can take, so that those never hold up an approval
LINGER_S = 3  # for the last answers to reach slow readers


class DrainingServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn would stop listening at once. A command that is finishing may yet need an approval."""
        yield


async def serve(app: ASGIApp, live: Live, sock: socket.socket, on_ready: Callable[[], None]) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    config = uvicorn.Config(
        app,
        http="h11",  # httptools takes headers without end
        h11_max_incomplete_event_size=MAX_HEAD,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=LINGER_S,
    )
    server, stop, hurry = DrainingServer(config), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: (hurry if stop.is_set() else stop).set()
        )
    async with asyncio.TaskGroup() as group:
        group.create_task(server.serve([sock]))
        housekeeping = group.create_task(live.run_housekeeping())
        on_ready()
        await stop.wait()
        await live.drain(hurry)
        housekeeping.cancel()
        server.should_exit = True
