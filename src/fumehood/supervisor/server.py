"""The supervisor process: one for each calling process, with all of that caller's sandboxes."""

import _socket
import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
from typing import NoReturn

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import has_mail, take_cancellations, unswept_path
from fumehood.ipc import messages, wire
from fumehood.ipc.plan import MASKS
from fumehood.kernel.pidfd import pidfd_open
from fumehood.kernel.process import close_all_but
from fumehood.supervisor import admission, limits
from fumehood.supervisor.box import Box
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.files import open_file
from fumehood.supervisor.launcher import Launcher
from fumehood.supervisor.masks.mask import MAX_KEPT_OPEN
from fumehood.supervisor.reactor import Reactor
from fumehood.supervisor.spare import Inits
from fumehood.supervisor.startup import Startup

TICK_SECONDS = 0.1  # how often masks and `fumehood cancel` are looked at
PRUNE_SECONDS = 60
IDLE_SECONDS = 0.5  # with no sandbox, before memory is given back
WORTH_SHRINKING = 16  # launches


class Supervisor:
    def __init__(self, sock: _socket.socket, launcher: Launcher) -> None:
        self.reactor = Reactor()
        self.inits = Inits(launcher, self.reactor)
        self.boxes: dict[str, Box] = {}
        self.launching: list[Box] = []
        self.ticking = self.leaving = False
        self.launches = self.shrunk_at = 0
        self.pruned: dict[str, float] = {}  # when, by state folder
        self.lifeline = Channel(self.reactor, sock, messages.REQUESTS, self.on_request, self.leave)
        # The socket alone would not do: a child that the caller forked may hold it open.
        self.reactor.watch(pidfd_open(os.getppid()), self.leave)
        woken, waker = os.pipe()
        self.reactor.watch(woken, self.leave)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: os.write(waker, b"."))

    def on_request(self, caller: Channel, request: messages.Message, fds: list[int]) -> None:
        try:
            match request:
                case messages.Execute():
                    admission.admit("another command", admission.COMMAND + self.promised())
                    self.find(request.sandbox).execute(request, caller, fds)
                case messages.Start():
                    self.start(request, caller, fds)
                case messages.Proceed() if (box := self.boxes.get(request.sandbox)) and not box.reason:
                    box.attempt(lambda: self.proceed(box, request))
                case messages.Proceed() if request.plan and request.plan.staging:  # made for a failed launch
                    from fumehood.supervisor.staging import conclude

                    conclude(self.reactor, request.plan.state, request.sandbox, False, lambda _: None)
                case messages.Close():
                    self.close(request, caller)
                case messages.OpenFile():
                    admission.admit("another open file", admission.COMMAND)
                    open_file(self.find(request.sandbox), request, caller)
                case messages.UpdateRules():
                    self.update_rules(self.find(request.sandbox), request, caller)
                case messages.Control() if request.sandbox in self.boxes:
                    self.boxes[request.sandbox].control(request)
                case messages.Connect():
                    self.connect(_socket.socket(fileno=fds.pop()))
        except FumehoodError as error:
            caller.send(messages.Failure.of(error))
        finally:
            wire.close_all(fds)

    def connect(self, sock: _socket.socket) -> None:
        caller = Channel(self.reactor, sock, messages.REQUESTS, self.on_request)
        try:
            admission.admit("another request", admission.CONNECTION)
        except FumehoodError as error:
            caller.send(messages.Failure.of(error))
            caller.close()

    def promised(self) -> int:
        """The descriptors that launches under way will take."""
        self.launching = [box for box in self.launching if box.startup and not box.reason]
        return admission.LAUNCHING * len(self.launching)

    def find(self, sandbox: str) -> Box:
        if sandbox not in self.boxes:
            raise SetupError(f"sandbox {sandbox} is closed", remedy="start a new sandbox")
        return self.boxes[sandbox]

    def start(self, request: messages.Start, caller: Channel, fds: list[int]) -> None:
        if self.leaving:  # nothing would end this one
            raise SetupError("the supervisor is ending", remedy="start a new sandbox")
        admission.admit("another sandbox", admission.SANDBOX + self.promised())
        kind = Startup
        if request.policy.isolation == "landlock":
            from fumehood.supervisor.landlocked import KeeperStartup

            kind = KeeperStartup
        box = self.boxes[request.id] = Box(self.reactor, request, fds.pop() if fds else None)
        box.startup = kind(box, caller, self.inits)
        self.launching.append(box)
        box.on_end.append(lambda: box.startup and self.boxes.pop(box.id, None))
        box.attempt(box.startup.begin)
        self.launches += 1
        if not self.ticking:
            self.ticking = True
            self.reactor.later(TICK_SECONDS, self.tick)
        self.tidy(request)

    def proceed(self, box: Box, request: messages.Proceed) -> None:
        masks = sum(mount.kind in MASKS for mount in request.plan.mounts) if request.plan else 0
        admission.admit("another sandbox", admission.COMMAND + self.promised() + min(masks, MAX_KEPT_OPEN))
        for name, (sandbox, argv) in request.servers.items():
            from fumehood.supervisor.local_servers import ServerBox

            box.egress.servers[name] = ServerBox(self.find(sandbox), argv)
        assert box.startup
        box.startup.proceed(request)
        if request.checkpoint:  # now, so that the import overlaps with init's work
            from fumehood.supervisor.checkpoints import Ending

            box.checkpoint = Ending(self.reactor, box.request.state, box.id)

    def update_rules(self, box: Box, request: messages.UpdateRules, caller: Channel) -> None:
        def answer(error: BaseException | None) -> None:
            if error and not isinstance(error, FumehoodError):
                error = SetupError(f"cannot update the rules: {error!r}", remedy="the old rules are in force")
            if box.status:
                box.status.follow(box.egress.policy)
            caller.send(messages.Failure.of(error) if isinstance(error, FumehoodError) else messages.Done())

        box.require_running()
        box.egress.update(request.policy, answer)

    def close(self, request: messages.Close, caller: Channel) -> None:
        def answer() -> None:
            self.boxes.pop(request.sandbox, None)
            caller.send(messages.Failure.of(box.unsealed) if box and box.unsealed else messages.Done())

        box = self.boxes.get(request.sandbox)
        if box is None or box.ended:
            answer()
        else:
            box.on_end.append(answer)
            box.end("closed") if request.at_once else box.close()

    def tidy(self, request: messages.Start) -> None:
        """Clears up after earlier runs, now and then, and off the path of any launch."""
        if time.monotonic() - self.pruned.get(request.state, -PRUNE_SECONDS) < PRUNE_SECONDS:
            return
        from fumehood.evidence.retention import prune_if_due

        def work() -> None:
            with contextlib.suppress(OSError, FumehoodError):
                limits.sweep(request.cgroup_root)
                prune_if_due(request.state, lambda: self.leaving)
                if os.path.exists(unswept_path(request.state)):
                    from fumehood.workspace.checkpoint import space

                    space.sweep(request.state)
                if os.listdir(f"{request.state}/staged"):
                    from fumehood.workspace.stage import sweep

                    sweep(request.state)

        self.pruned[request.state] = time.monotonic()
        threading.Thread(target=work).start()

    def tick(self) -> None:
        live = [box for box in self.boxes.values() if not box.reason]
        for state in {box.request.state for box in live}:
            if has_mail(state):
                self.take_mail(state, {box.id: box for box in live if box.request.state == state})
        for box in live:
            box.attempt(box.tick)
        self.ticking = bool(live)
        if live:
            self.reactor.later(TICK_SECONDS, self.tick)
        elif (launches := self.launches) >= self.shrunk_at + WORTH_SHRINKING:
            self.reactor.later(IDLE_SECONDS, lambda: self.shrink(launches))

    def take_mail(self, state: str, boxes: dict[str, Box]) -> None:
        commands = {e.request.id: e for box in boxes.values() for e in box.executions.values()}
        for wanted in take_cancellations(state, boxes.keys() | commands.keys()):
            boxes[wanted].end("cancelled") if wanted in boxes else commands[wanted].stop("cancelled")

    def shrink(self, launches: int) -> None:
        """Ended sandboxes are cycles, which wait for a full collection; malloc then keeps what they held."""
        from fumehood.kernel.libc import libc

        if launches != self.launches:
            return  # it was not idle after all
        self.shrunk_at = launches
        gc.collect()
        if trim := getattr(libc, "malloc_trim", None):  # glibc's
            trim(0)

    def leave(self) -> NoReturn:
        """The caller is gone, so its sandboxes end, each with a sealed log."""
        for box in self.boxes.values():
            if box.egress.gateway:  # now: the event loop finishes its turn, in which it could send a commit
                box.egress.gateway.close()
        raise SystemExit

    def run(self) -> None:
        try:
            self.reactor.run()
        finally:
            self.leaving = True
            self.lifeline.close()  # so that a caller which lives on knows to start another supervisor
            for fd, callbacks in list(self.reactor.watched.items()):
                if self.leave in callbacks.values():
                    self.reactor.unwatch(fd)
            for box in list(self.boxes.values()):
                box.egress.patience = 0
                box.end("caller_gone")
            deadline = time.monotonic() + 10
            while not all(box.ended for box in self.boxes.values()) and time.monotonic() < deadline:
                with contextlib.suppress(SystemExit):
                    self.reactor.run_briefly()
            for thread in threading.enumerate()[1:]:  # pruning, and the tail of --events
                thread.join(5 if not thread.daemon or thread.name == "fumehood-events" else 0)


def serve(sock: _socket.socket, launcher: Launcher) -> NoReturn:
    status = 1
    try:
        os.chdir("/")
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        gc.freeze()
        Supervisor(sock, launcher).run()
    except SystemExit:
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        close_all_but()  # now, so that the launcher need not wait while the kernel frees our memory
        os._exit(status)
