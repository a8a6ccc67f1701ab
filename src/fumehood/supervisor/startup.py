"""A sandbox's launch, step by step: get an init, send it the plan, read its state back, and answer."""

import _socket
import marshal
import os
import resource
from typing import TYPE_CHECKING, Any

import msgspec

from fumehood.errors import SetupError
from fumehood.evidence import keys
from fumehood.evidence.state import stage_path
from fumehood.ipc import messages
from fumehood.machine import delegation
from fumehood.machine.cgroups import Enforcer
from fumehood.machine.limits import limits_for
from fumehood.supervisor.channel import Channel, encode
from fumehood.supervisor.egress import Egress
from fumehood.supervisor.masks.watch import Masks
from fumehood.supervisor.read_back import read_back
from fumehood.supervisor.spare import Inits, split
from fumehood.supervisor.status import StatusFile

if TYPE_CHECKING:
    from fumehood.supervisor.box import Box
    from fumehood.supervisor.local_servers import ServerBox

SETUP_SECONDS = 60  # a hung network file system can hold a mount up for good
MAX_REPORT = 16 * 1024
# As they were when the supervisor started. A core limit of 1 also keeps the host's dump handler from running.
RLIMITS = [
    (resource.RLIMIT_NOFILE, *resource.getrlimit(resource.RLIMIT_NOFILE)),
    (resource.RLIMIT_CORE, *[int(resource.getrlimit(resource.RLIMIT_CORE)[1] != 0)] * 2),
]


class Startup:
    """With namespaces. `landlocked.KeeperStartup` is the same for the other level of isolation."""

    def __init__(self, box: "Box", caller: Channel, inits: Inits) -> None:
        self.box, self.caller, self.inits = box, caller, inits
        self.ordered: _socket.socket | None = None  # a clone that awaits its plan
        self.complained = False  # init has said why it failed

    def begin(self) -> None:
        delegation.acquire(self.box.request.cgroup_root, [os.getpid(), self.inits.launcher.pid])
        self.ordered = self.order()
        if self.box.request.workspace is not None:  # while the caller plans
            import fumehood.supervisor.project.driver  # noqa: F401

    def order(self) -> _socket.socket | None:
        return self.inits.order(private_network=self.box.request.policy.network.mode != "unmanaged")

    def proceed(self, request: messages.Proceed, servers: "dict[str, ServerBox]") -> None:
        if request.plan is None:
            raise request.refusal.error() if request.refusal else SetupError("there is no plan")
        box = self.box
        box.plan, box.staged = request.plan.for_sandbox(box.id), bool(request.plan.staging)
        box.timer = box.reactor.later(SETUP_SECONDS, lambda: box.fail(hung()))
        box.limits = limits_for(box.plan, box.request.state, box.request.cgroup_root)
        box.egress = Egress(
            box.reactor, box.request, box.plan, box.journal, box.note, box.fail, box.ask_init, servers
        )
        if (
            box.plan.project.roots
            or box.plan.project.shadows
            or box.plan.project.stand_ins
            or box.plan.project.around
        ):
            from fumehood.supervisor.project.driver import Driver

            def remount(top: str) -> int:
                assert box.masks
                return box.masks.remounter.mount("tracked", top, "", True)

            state, policy = box.request.state, box.request.policy
            box.project = Driver(
                box.reactor, state, box.id, box.plan, policy, attempt=box.attempt, remount=remount
            )
        box.masks = Masks(box.plan, box.reactor, self.inits.launcher, box.project, box.on_mask_lost)
        layout = {
            "staging": (box.plan.staging, stage_path(box.request.state, box.id)),
            "files": (),
            "symlinks": box.plan.symlinks,
            "env": box.plan.env,
            "temporary_home": box.plan.temporary_home(),
            "hostname": box.plan.hostname,
            "umask": request.umask,
            "watch": box.plan.watch,
            "filter_prefix": box.polls.prepare(),
            "remountable": box.masks.is_needed,
        }

        def build(layout: dict[str, Any]) -> None:
            box.attempt(lambda: self.build(layout))

        if box.project:
            box.project.begin(lambda: box.egress.prepare(layout, build))
        else:
            box.egress.prepare(layout, build)

    def build(self, layout: dict[str, Any]) -> None:
        box = self.box
        own = box.project.run.source if box.project else str
        base, layout["mounts"] = split(box.plan, int(box.limits["scratch"].value or 0), own)
        sock, has_base = (self.ordered, False) if self.ordered else self.inits.take(base)
        self.instruct(sock, *([] if has_base else [base.message()]), marshal.dumps(layout))
        self.inits.get_ahead(base)
        self.get_ready()

    def instruct(self, sock: _socket.socket, *orders: bytes) -> None:
        box = self.box
        box.init = Channel(box.reactor, sock, messages.REPORTS, box.on_report, box.on_hangup, MAX_REPORT)
        for order in orders:
            box.init.send_bytes(order)
        # All the rest happens while init mounts.
        box.enforcer = Enforcer(box.id, box.limits, box.request.cgroup_root)
        self.inits.launcher.answer_for(box.enforcer.folders)
        rlimits = RLIMITS + [(kind, value, value) for kind, value in box.enforcer.rlimits]
        box.init.send_bytes(marshal.dumps(rlimits), box.enforcer.open_joins())

    def get_ready(self) -> None:
        keys.preload(self.box.request.state)

    def on_failed(self, report: messages.Failed) -> None:
        from fumehood.machine.diagnosis import diagnose

        self.complained = True
        raise diagnose(report.step, report.errno, report.detail)

    def on_ready(self, ready: messages.Ready, fds: list[int]) -> None:
        box = self.box
        assert box.enforcer and box.masks
        box.status = StatusFile(fds.pop(int(box.plan.watch)), box.plan, box.limits)  # after any listener
        if box.plan.watch:
            from fumehood.supervisor.watch import Watcher

            watcher = Watcher(
                fds[0],
                box.plan,
                box.pid,
                lambda found: box.deny(found, inferred=True),
                state=box.request.state,
                tell_workload=box.status.note,
            )
            box.forget_watched = watcher.forget
            box.hold(fds.pop(0), watcher.on_readable)
        box.masks.watch(box.pid, fds)
        state = read_back(box.pid, ready, box.plan, box.enforcer, box.id)
        box.egress.open(fds, lambda: box.attempt(lambda: self.answer(state)))

    def answer(self, state: dict[str, Any]) -> None:
        box = self.box
        assert box.timer and box.status
        box.polls.begin()
        state["seccomp_program"] = box.polls.installed(state["seccomp_program"])
        box.status.start(box.request.policy)
        state["egress"] = box.egress.state()
        box.journal.started(box.plan, box.limits, state)
        box.timer.cancel()
        if lifetime := box.limits["lifetime"].value:
            box.timer = box.reactor.later(lifetime, lambda: box.end("lifetime"))
        box.startup = None
        self.caller.send(messages.Started(msgspec.Raw(encode(state))))


def hung() -> SetupError:
    return SetupError(
        f"the sandbox was not ready after {SETUP_SECONDS} seconds",
        remedy="check that the workspace and the granted paths answer, if they are on a network file system",
    )
