"""The life of one broker: it reads what it needs of the host, confines itself, and then follows orders.

Until it is confined and has been read back, it reads nothing that a workload or a server wrote.
"""

import asyncio
import concurrent.futures.thread
import contextlib
import os
import pkgutil
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
import uvloop

from fumehood.authority.roots import verifying_context
from fumehood.broker import library_data
from fumehood.broker.activity import is_busy
from fumehood.broker.gateway import THREADS, Gateway
from fumehood.broker.router import Router
from fumehood.broker.supervisor import Supervisor
from fumehood.errors import FumehoodError
from fumehood.ipc import part, wire
from fumehood.ipc.environment import read_environment
from fumehood.ipc.gateway import control
from fumehood.kernel.seccomp import ALLOW, EQUALS, HAS_ANY_BIT, If, Rule

UNWIND_SECONDS = 8  # for a statement to be cancelled, a budget refunded, or a rotated token kept
CLONE_THREAD, SOCK_FLAGS = 0x10000, (0, socket.SOCK_CLOEXEC, socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK)
STREAM = If(1, EQUALS, *(socket.SOCK_STREAM | flags for flags in SOCK_FLAGS))
RULES = [
    *part.RULES,
    Rule(
        ALLOW, "socket", If(0, EQUALS, socket.AF_INET, socket.AF_INET6), STREAM, why="TCP, and no Unix socket"
    ),
    Rule(
        ALLOW, "socketpair", If(0, EQUALS, socket.AF_UNIX), STREAM, why="a stream cannot be aimed elsewhere"
    ),
    Rule(ALLOW, "connect accept4", why="to servers, and from the listeners that it is given: it has no bind"),
    Rule(ALLOW, "splice pipe2 epoll_create1 eventfd2", why="relaying, and the event loop"),
    Rule(ALLOW, "clone", If(0, HAS_ANY_BIT, CLONE_THREAD), why="threads, and no process"),
    Rule(ALLOW, "set_robust_list rseq sched_yield clock_nanosleep", why="the same"),
]
# What rules can come to need later, since `update_rules` can bring any rule.
FOR_RULES = (
    "datetime",
    "zoneinfo",
    "re2",
    "fumehood.policy.file_rules",
    "fumehood.authority.approvals",
    "fumehood.authority.tightening",
)
ORDERS: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(tuple[int, control.Order])


def preload(modules: list[str], roots: tuple[str | None, ...] | None) -> None:
    """In the fork server, so that the brokers share the work and the memory. It is told nothing secret."""
    part.import_all([*FOR_RULES, *(name.partition(":")[0] for name in modules)])
    with contextlib.suppress(FumehoodError):  # the broker meets it again, and says so
        for name in filter(lambda name: ":" in name, modules):
            pkgutil.resolve_name(name)()
        if roots:
            verifying_context(*roots)


def main(own: part.Part) -> None:
    payload, (variables,) = own.reader.receive()
    setup, environ = msgspec.msgpack.decode(payload, type=control.Setup), read_environment(variables)
    os.close(variables)
    if "TZ" in environ:
        os.environ["TZ"] = environ["TZ"]
    time.tzset()  # reads the machine's zone, for rules that name none
    supervisor = Supervisor(socket.socket(fileno=os.dup(own.sock.fileno())))
    router: Router | Exception
    try:
        router = Router(Gateway(setup.sandbox, setup.policy, environ, supervisor))
    except Exception as error:
        router = error
    own.confine(b"fumehood-broker", RULES, network=True)
    library_data.read_through(supervisor)
    loop = uvloop.new_event_loop()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(THREADS))
    own.report()
    while isinstance(router, Exception):
        supervisor.send(control.answer(ORDERS.decode(own.reader.receive()[0])[0], router))
    loop.run_until_complete(Broker(setup, router).serve(own.reader))


class Broker:
    def __init__(self, setup: control.Setup, router: Router) -> None:
        self.setup, self.router, self.gateway = setup, router, router.gateway
        self.orphaned = asyncio.Event()
        self.drain_until = float("inf")
        self.closing: asyncio.Task[control.Closed] | None = None
        self.fds: list[int] = []  # of the order in hand

    async def serve(self, reader: wire.Reader) -> None:
        loop, self.serving = asyncio.get_running_loop(), asyncio.current_task()

        def take_orders() -> None:
            try:
                reader.fill()
                while frame := reader.pop():
                    self.fds = frame[1]
                    self.follow(*ORDERS.decode(frame[0]))
            except Exception:  # the supervisor has gone, or cannot be understood
                loop.remove_reader(reader.sock.fileno())
                self.router.close()
                self.orphaned.set()

        loop.add_reader(reader.sock.fileno(), take_orders)
        reader.sock.setblocking(True)  # for answers; the event loop has switched that off
        await self.orphaned.wait()
        await self.close(control.Close(0))

    def follow(self, number: int, order: control.Message) -> None:
        def answer(value: object) -> None:
            if number:
                self.gateway.supervisor.send(control.answer(number, value))

        def done(task: "asyncio.Future[Any]") -> None:
            if not task.cancelled():  # otherwise the sandbox is ending, which the supervisor knows
                answer(task.exception() or task.result())

        value = HANDLERS[type(order)](self, order)
        if asyncio.iscoroutine(value):
            value = self.gateway.spawn(value)
        value.add_done_callback(done) if isinstance(value, asyncio.Future) else answer(value)

    def get_trust(self, _: control.GetTrust) -> control.TrustStores:
        trust = self.router.trust
        files, trust.files = trust.files, {}  # 400 KB, of no use once init has them
        return control.TrustStores(files, trust.env)

    def load(self, _: control.Load) -> Coroutine[Any, Any, control.Loaded]:
        def on_caller_gone(pidfd: int = self.fds[0]) -> None:
            """At once, or a commit could be sent before the supervisor's order comes."""
            asyncio.get_running_loop().remove_reader(pidfd)
            self.router.close()

        asyncio.get_running_loop().add_reader(self.fds[0], on_caller_gone)
        return self.read_secrets()

    async def read_secrets(self) -> control.Loaded:
        self.gateway.spawn(self.gateway.ongoing.keep_hours())
        return control.Loaded(
            await self.router.load(self.setup.servers), sorted(self.gateway.authority.ports())
        )

    async def open_ports(self, _: control.OpenPorts) -> None:
        await self.router.ports.open()

    def resolve(self, order: control.Resolve) -> list[bool]:
        return list(map(self.gateway.authority.may_resolve, order.names))

    def accept(self, order: control.Accept) -> None:
        self.router.accept(socket.socket(fileno=self.fds[0]), order.host, order.port)

    async def update(self, order: control.Update) -> None:
        """In one step, or not at all. The authority stays, and so do its budgets, taint and questions."""
        gateway, ports = self.gateway, self.router.ports
        try:
            # The step that is likeliest to fail comes first. A listener alone lets nothing through.
            await ports.open(gateway.authority.with_only_rules(order.policy).ports("localhost"))
            gateway.log.flush()  # what the old rules allowed comes before the change
            gateway.authority.update(
                order.policy, lambda: gateway.supervisor.call(control.RulesUpdated(order.number))
            )
            gateway.dialer.policy = order.policy
            gateway.ongoing.recheck()
        finally:
            await ports.open()

    def end_command(self, _: control.EndCommand) -> None:
        self.router.end_command()

    def is_busy(self, _: control.IsBusy) -> bool:
        return not self.gateway.closed and is_busy(self.router)

    def server_event(self, order: control.ServerOutput | control.ServerExit) -> None:
        for service in self.router.services.values():
            if hasattr(service, "on_server_event"):
                service.on_server_event(order)

    def close(self, order: control.Close) -> "asyncio.Task[control.Closed]":
        self.drain_until = min(self.drain_until, time.monotonic() + order.drain_seconds)
        if not (order.drain_seconds or self.closing):
            self.router.close()
        self.closing = self.closing or asyncio.create_task(self.drain_and_close())
        return self.closing

    async def drain_and_close(self) -> control.Closed:
        router, began = self.router, time.monotonic()
        if not self.gateway.closed:
            router.begin_drain()
            while not router.delivery.is_over() and (now := time.monotonic()) < self.drain_until:
                await asyncio.sleep(min(0.001 + (now - began) / 10, 0.05))
            router.delivery.give_up()
            router.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(UNWIND_SECONDS):
                while others := asyncio.all_tasks() - {self.closing, self.serving}:
                    await asyncio.wait(others)
                await self.gateway.authority.on_loop.finish()
        return control.Closed(router.delivery.warnings, self.gateway.authority.spent())


HANDLERS: dict[type, Callable[[Broker, Any], Any]] = {
    control.GetTrust: Broker.get_trust,
    control.Load: Broker.load,
    control.OpenPorts: Broker.open_ports,
    control.Resolve: Broker.resolve,
    control.Accept: Broker.accept,
    control.Update: Broker.update,
    control.EndCommand: Broker.end_command,
    control.IsBusy: Broker.is_busy,
    control.ServerOutput: Broker.server_event,
    control.ServerExit: Broker.server_event,
    control.Close: Broker.close,
}
