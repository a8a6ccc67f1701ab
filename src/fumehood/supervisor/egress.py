"""One sandbox's ways out: its rules, its stub network, and in proxy mode its gateway."""

import os
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import PolicyError, SetupError
from fumehood.policy import Policy
from fumehood.policy.outside import Outside
from fumehood.supervisor.network import Network

if TYPE_CHECKING:
    import asyncio
    import socket

    from fumehood.authority import Authority
    from fumehood.broker.fronts import Forker
    from fumehood.broker.gateway import Gateway
    from fumehood.supervisor.box import Box
    from fumehood.supervisor.local_servers import ServerBox

DRAIN_SECONDS = 30  # in all, for servers that keep reading
HURRIED_SECONDS = 2  # the front may have yet to start
ROTATION_SECONDS = 8  # for a refresh token on its way: less than a supervisor that is leaving has
OUTCOME_SECONDS = 0.2  # for calls that were cut to log how they ended
UPDATED = ("rules", "network", "allow", "sources", "mode_is_stated")
forker: "Forker | None" = None


class Egress:
    """Loads no more than it needs: a sandbox with no network that tries nothing has no rules to consult."""

    def __init__(self, box: "Box") -> None:
        self.box = box
        self.policy = box.request.policy
        self.network: Network | None = None
        self.gateway: Gateway | None = None
        self.servers: dict[str, ServerBox] = {}
        self._authority: Authority | None = None
        self.awaited: set[asyncio.Future[socket.socket]] = set()  # from init
        self.warnings: list[str] = []
        self.patience = DRAIN_SECONDS

    def authority(self) -> "Authority":
        if self._authority is None:
            from fumehood.authority import Authority

            box = self.box
            self._authority = Authority(
                self.policy,
                box.journal.record,
                box.note,
                state=box.request.state,
                owner=box.id,
                environ=self.outside(),
            )
        return self._authority

    def outside(self) -> Outside:
        environ = {os.fsdecode(name): os.fsdecode(value) for name, value in self.box.request.environ.items()}
        return Outside(environ, self.box.plan.untrusted())

    def then(self, work: Coroutine[Any, Any, Any], step: Callable[[Any], None]) -> None:
        """A step of the launch that waits for the gateway."""
        assert self.gateway

        def done(task: Any) -> None:
            if not task.cancelled():
                self.box.attempt(lambda: step(task.result()))

        self.gateway.spawn(work).add_done_callback(done)

    def prepare(self, layout: dict[str, Any], build: Callable[[dict[str, Any]], None]) -> None:
        """Adds the gateway's files and variables to the layout, and has it built."""
        if self.policy.deciders or self.policy.budgets:
            self.authority()  # now, so that a model or a database that cannot be read refuses the launch
        if self.policy.network.mode != "proxy":
            return build(layout | {"redirect": None})
        loop = self.box.reactor.start_asyncio()
        loop.call_soon(self.box.attempt, lambda: self.start_gateway(layout, build))

    def start_gateway(self, layout: dict[str, Any], build: Callable[[dict[str, Any]], None]) -> None:
        from fumehood.broker.fronts import Forker
        from fumehood.broker.gateway import Gateway

        global forker
        forker = forker or Forker()
        self.gateway = Gateway(self.policy, self.authority(), self.outside(), forker, self.inside)
        self.gateway.server_boxes = self.servers
        credentials = self.gateway.credentials.values()
        self.box.journal.redactor.secrets = lambda: (form for each in credentials for form in each.needles)
        self.authority().secrets = self.box.journal.redactor.unguessable

        def add(prepared: tuple[dict[str, bytes], dict[str, str]]) -> None:
            files, env = prepared
            layout["files"] = (*layout["files"], *files.items())
            layout["env"] = {os.fsencode(name): os.fsencode(text) for name, text in env.items()} | layout[
                "env"
            ]
            build(layout | {"redirect": sorted(self.authority().ports())})

        self.then(self.gateway.prepare(), add)

    def open(self, fds: list[int], opened: Callable[[], None]) -> None:
        """Takes over the descriptors of the sandbox's network."""
        if self.policy.network.mode != "unmanaged":
            accept = self.gateway.accept if self.gateway else None
            self.network = Network(self.box.reactor, fds[:], self.authority, accept)
            fds.clear()
        if self.gateway:
            self.then(self.gateway.ports.open(), lambda _: opened())
        else:
            opened()

    async def inside(self, family: int) -> "socket.socket":
        import asyncio
        import socket

        made: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()

        def answer(code: int, fds: list[int]) -> None:
            if made.done():
                return
            if code or not fds:
                made.set_exception(OSError(code, os.strerror(code)))
            else:
                made.set_result(socket.socket(fileno=fds.pop()))

        self.box.ask_init(answer, "socket", int(family))
        self.awaited.add(made)
        made.add_done_callback(self.awaited.discard)
        sock = await made
        sock.setblocking(False)
        return sock

    def update(self, newer: Policy, answer: Callable[[BaseException | None], None]) -> None:
        from fumehood.authority import Authority

        policy = with_rules_of(newer, self.policy)
        if not (gateway := self.gateway):
            self.swap(policy)
            return answer(None)

        async def update() -> None:
            try:
                # The one step that can fail comes first. A listener alone lets nothing through.
                bare = msgspec.structs.replace(policy, budgets=(), deciders=())
                await gateway.ports.open(
                    Authority(bare, self.box.journal.record, self.box.note).ports("localhost")
                )
                self.swap(policy)
            finally:
                await gateway.ports.open()

        ended = SetupError(f"sandbox {self.box.id} has ended", remedy="start a new sandbox")
        gateway.spawn(update()).add_done_callback(lambda t: answer(ended if t.cancelled() else t.exception()))

    def swap(self, policy: Policy) -> None:
        """In one step, or not at all. The authority stays, and so do its budgets, taint and questions."""
        self.authority().update(policy)
        try:
            self.box.journal.rules_updated(policy)
        except SetupError:
            self.authority().update(self.policy)
            raise
        self.policy = policy
        if self.gateway:
            self.gateway.policy = self.gateway.dialer.policy = policy
            self.gateway.recheck()

    def refuse_new(self) -> None:
        """The command has ended: new look-ups, connections and calls are denied from now on, for good.

        What the workload has sent by now goes through, even if nothing has accepted or read it yet.
        """
        if self.network and self.gateway and not self.gateway.closed:
            from fumehood.ipc.gateway.messages import COMMAND_ENDED

            self.network.flush()
            self.network.late = COMMAND_ENDED
            self.gateway.refuse_new()

    def is_busy(self) -> bool:
        """Whether a process that sleeps may be waiting for the gateway."""
        if not self.gateway or self.gateway.closed:
            return False
        from fumehood.broker.activity import is_busy

        return is_busy(self.gateway)

    def drain(self, then: Callable[[], object]) -> None:
        """Once no process is left: lets what they sent reach its servers, as it would with no sandbox.

        Then it closes, and `warnings` tells of what did not arrive.
        """
        gateway, loop, began = self.gateway, self.box.reactor.asyncio, time.monotonic()
        if not gateway or not loop:
            return self.on_drained(then, [])
        if gateway.closed or not self.network:
            return self.on_drained(then, gateway.delivery.warnings)
        self.network.flush()
        gateway.delivery.begin()

        def wait() -> None:
            for made in self.awaited:
                made.cancel()
            now = time.monotonic()
            if gateway.delivery.is_over() or now > began + self.patience:
                self.on_drained(then, gateway.delivery.give_up())
            else:
                self.box.reactor.later(min(0.001 + (now - began) / 10, 0.05), wait)

        wait()

    def on_drained(self, then: Callable[[], object], warnings: list[str]) -> None:
        self.warnings = warnings
        gateway, began = self.gateway, time.monotonic()
        self.close()

        def wait() -> None:
            waited = time.monotonic() - began
            rotating = gateway and any(token.rotating for token in gateway.access_tokens())
            cut = gateway and gateway.ongoing.in_use
            if (rotating and waited < ROTATION_SECONDS) or (cut and waited < OUTCOME_SECONDS):
                self.box.reactor.later(waited / 10, wait)
            else:
                then()

        wait()

    def hurry(self) -> None:
        """For a command that was stopped: whoever stopped it does not want to wait for slow servers."""
        self.patience = HURRIED_SECONDS

    def spent(self) -> list[dict[str, Any]]:
        """The budgets' totals, for the seal."""
        return self._authority.spent() if self._authority else []

    def close(self) -> None:
        for part in (self.network, self.gateway, self._authority):
            if part:
                part.close()
        self.network = self.gateway = None
        while self.servers:
            self.servers.popitem()[1].box.end("closed")


def with_rules_of(newer: Policy, current: Policy) -> Policy:
    """`newer` may leave the rest out, but may not ask for a change that only a new sandbox can make."""
    replace, unstated = msgspec.structs.replace, Policy()
    if current.network.mode != "proxy" and newer.network.mode == "proxy":
        raise PolicyError("this sandbox has no gateway", remedy='start it with network.mode = "proxy"')
    levels = ((newer, current, unstated), (newer.network, current.network, unstated.network))
    for versions in levels:
        for name in versions[0].__struct_fields__:
            wanted, *accepted = (getattr(version, name) for version in versions)
            if name not in UPDATED and wanted not in accepted:
                raise PolicyError(
                    f"update_rules cannot change {name}: only rules and network.allow",
                    remedy=f"leave {name} as it was, or start a new sandbox",
                )
    return replace(current, rules=newer.rules, network=replace(current.network, allow=newer.network.allow))
