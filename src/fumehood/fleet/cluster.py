"""All that touches Ray: which nodes get work, reserving room on one, and noticing that one is lost."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import msgspec

import fumehood
from fumehood.errors import FumehoodError, SetupError, UnsupportedError, missing_extra
from fumehood.fleet import wire
from fumehood.fleet.actor import MAX_CALLS, NodeActor
from fumehood.fleet.cargo import Cargo
from fumehood.policy import Policy

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise missing_extra("a fleet needs Ray", "ray") from None

JOIN_SECONDS = 180  # for Ray to start the actor, and for that to make its first sandbox
LAYER_SECONDS = 600  # for one piece of a layer, or for the whole to reach the disk
REFRESH_SECONDS = 1.0  # between looks for nodes that came or went


class NodeLostError(SetupError):
    """A node went away with a sandbox on it. The command may have had any part of its effect."""


class Node:
    def __init__(self, id: str, address: str, resources: dict[str, float]) -> None:
        self.id, self.address, self.resources = id, address, resources
        self.name = f"node {id[:8]} ({address})"
        self.status = "joining"  # then ready, refused, lost or closed
        self.reason = self.key = ""
        self.actor: Any = None
        self.asked_at = time.monotonic()

    def send(self, verb: str, *arguments: object) -> Any:
        if self.status == "lost":
            raise self.lost()
        if self.status == "closed":
            raise SetupError("the fleet is closed", "make a new one")
        require_connected()
        self.asked_at = time.monotonic()
        return self.actor.ask.remote(msgspec.msgpack.encode((verb, arguments)))

    def receive(self, pending: Any, kind: Any, give_up: Callable[[], bool] = lambda: False) -> Any:
        while not give_up():
            require_connected()
            try:
                return wire.unpack(ray.get(pending, timeout=0.2), kind)
            except GetTimeoutError:
                if self.status == "lost":
                    raise self.lost() from None
            except RayTaskError as error:
                raise SetupError(f"{self.name} failed: {last_line(error)}", "see Ray's logs") from None
            except RayError as error:
                self.drop("lost", last_line(error))
                raise self.lost() from None
        raise SetupError(f"stopped waiting for {self.name}", "check the node with `ray status`")

    def ask(self, verb: str, kind: Any, *arguments: object) -> Any:
        return self.receive(self.send(verb, *arguments), kind)

    def drop(self, status: str, reason: str) -> None:
        """If the node is only out of reach, its sandboxes end with the actor once Ray gets through."""
        if self.status in ("joining", "ready"):
            self.status, self.reason = status, reason
            if self.actor and ray.is_initialized():
                ray.kill(self.actor)

    def lost(self) -> NodeLostError:
        remedy = "the command may have run in part; if it is safe to repeat, pass retries=1"
        return NodeLostError(f"{self.name} was lost", remedy)


class Reservation(NamedTuple):
    group: Any  # the placement group that holds the resources
    node: Node


class Cluster:
    def __init__(self, settings: wire.PoolSettings, cargo: Cargo) -> None:
        require_connected()
        self.settings, self.cargo = settings, cargo
        self.needs = resources(settings.policy)
        self.nodes: dict[str, Node] = {}
        self.closed = False
        self.refreshed_at = -REFRESH_SECONDS
        self.lock = threading.Lock()
        self.waiting: dict[SimpleQueue[Reservation], list[str]] = {}  # each one's usable nodes; oldest first
        self.handing = threading.Lock()
        self.joining: list[threading.Thread] = []

    def refresh_nodes(self) -> None:
        """Each new node is tried on a thread of its own, so that a slow one holds up no work."""
        if not self.closed:
            require_connected()
        with self.lock:
            if self.closed or time.monotonic() - self.refreshed_at < REFRESH_SECONDS:
                return
            self.refreshed_at = time.monotonic()
            for found in ray.nodes():  # type: ignore[no-untyped-call]
                node = self.nodes.get(found["NodeID"])
                if node and not found["Alive"]:
                    node.drop("lost", "Ray reports that it is dead")
                elif found["Alive"] and not node:
                    node = Node(found["NodeID"], found["NodeManagerAddress"], found["Resources"])
                    self.nodes = self.nodes | {node.id: node}  # readers take no lock
                    thread = threading.Thread(target=self.admit, args=(node,), daemon=True)
                    self.joining.append(thread)
                    thread.start()

    def admit(self, node: Node) -> None:
        for name, need in self.needs.items():
            if (has := node.resources.get(name, 0)) < need:
                return node.drop("refused", f"a sandbox needs {need:g} {name}, and it has {has:g}")
        settings = msgspec.structs.replace(self.settings, labels=self.settings.labels | {"node": node.id})
        try:
            here = NodeAffinitySchedulingStrategy(node.id, soft=False)
            options = {"num_cpus": 0, "max_restarts": 0, "max_task_retries": 0, "max_concurrency": MAX_CALLS}
            node.actor = ray.remote(NodeActor).options(scheduling_strategy=here, **options).remote()
            if self.cargo.layers:
                node.receive(node.send("greet", fumehood.__version__), None, self.impatience(node))
                self.cargo.deliver(node, self.impatience(node, LAYER_SECONDS))
            pending = node.send("join", fumehood.__version__, msgspec.msgpack.encode(settings))
            node.key = node.receive(pending, str, self.impatience(node))
            if node.status == "joining":
                node.status = "ready"
        except FumehoodError as error:
            node.drop("refused", f"{error} ({error.remedy})")
        except Exception as error:  # whatever it was, the node gets no work
            node.drop("refused", last_line(error))

    def impatience(self, node: Node, seconds: float = JOIN_SECONDS) -> Callable[[], bool]:
        """Whether to give up on a joining node. The time is for each call, so a large image gets through."""
        return lambda: self.closed or time.monotonic() - node.asked_at > seconds

    def usable(self) -> list[str]:
        while True:
            self.refresh_nodes()
            if self.closed:
                raise SetupError("the fleet is closed", "make a new one")
            statuses = {id: node.status for id, node in self.nodes.items()}
            if ready := [id for id, status in statuses.items() if status == "ready"]:
                return ready
            if "joining" not in statuses.values():
                why = "; ".join(f"{n.name} is {n.status}: {n.reason}" for n in list(self.nodes.values())[:5])
                raise UnsupportedError(f"no node can run this policy: {why}", "fix a node, or add one")
            time.sleep(0.05)

    def room(self) -> int:
        """How many sandboxes the usable nodes hold at once."""
        nodes = [self.nodes[id] for id in self.usable()]
        return sum(min(int(n.resources[name] / need) for name, need in self.needs.items()) for n in nodes)

    @contextlib.contextmanager
    def reserve(self, stop: threading.Event | None, failed: Mapping[str, FumehoodError]) -> Iterator[Node]:
        """Holds one sandbox's resources on a usable node that has not `failed`. Waits if they are full."""
        while not (place := self.find_place(stop, failed)):
            if stop and stop.is_set():
                raise SetupError("the batch was interrupted", "run it again")
        try:
            yield place.node
        finally:
            self.pass_to_waiter(place)

    def find_place(
        self, stop: threading.Event | None, failed: Mapping[str, FumehoodError]
    ) -> Reservation | None:
        """From Ray, or from a sandbox of ours that ends. None when the usable nodes change."""
        usable = self.usable()
        if not (wanted := [id for id in usable if id not in failed]):
            raise failed[usable[0]]
        selector = {"ray.io/node-id": f"in({','.join(wanted)})"}
        group = ray.util.placement_group([self.needs], bundle_label_selector=[selector])
        inbox: SimpleQueue[Reservation] = SimpleQueue()
        place, pause = None, 0.002
        with self.handing:
            self.waiting[inbox] = wanted
        try:
            while not place and self.usable() == usable and not (stop and stop.is_set()):
                try:
                    place = inbox.get(timeout=pause)
                except Empty:
                    pause = min(pause * 2, 0.5)
                    table = ray.util.placement_group_table(group)
                    if table["state"] == "CREATED":
                        place = Reservation(group, self.nodes[table["bundles_to_node_id"][0]])
        finally:
            with self.handing:
                self.waiting.pop(inbox, None)
            if not place or place.group is not group:
                release(group)
            if not inbox.empty():
                self.pass_to_waiter(inbox.get())
        return place

    def pass_to_waiter(self, place: Reservation) -> None:
        """Ray retries a waiting reservation only about once a second, which short jobs would each pay."""
        with self.handing:
            for inbox, wanted in self.waiting.items():
                if place.node.status == "ready" and place.node.id in wanted:
                    del self.waiting[inbox]
                    return inbox.put(place)
        release(place.group)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.closed = True
        for thread in self.joining:
            thread.join()

    def stop_actors(self) -> None:
        if not ray.is_initialized():
            return  # the actors went with the connection
        leaving = [(node, node.send("leave")) for node in self.nodes.values() if node.status == "ready"]
        for node, pending in leaving:
            with contextlib.suppress(FumehoodError):
                node.receive(pending, None)
            node.drop("closed", "")


def require_connected() -> None:
    """Unconnected, Ray would start a cluster of its own at the next call, and listen on the network."""
    if not ray.is_initialized():
        raise SetupError("this process is not connected to Ray", 'call ray.init(address="auto") first')


def release(group: Any) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def resources(policy: Policy) -> dict[str, float]:
    """What Ray sets aside for one sandbox. The kernel on the node enforces the same numbers."""
    cpus, memory = policy.limits.cpus, policy.limits.memory
    needs = {"CPU": float(cpus) if isinstance(cpus, int | float) else 1.0}
    return needs | ({"memory": memory} if isinstance(memory, int) else {})


def last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:300]
