"""A pool's ready sandboxes: making them, telling when one is out of date, and destroying them."""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fumehood.api.parameters import Path
from fumehood.api.sandbox import Sandbox, umask
from fumehood.errors import FileError, FumehoodError, SetupError
from fumehood.evidence.state import file_version, log_path, remove, state_folder
from fumehood.ipc import messages
from fumehood.ipc.plan import Plan
from fumehood.planner.planner import make_plan
from fumehood.planner.servers import environment_beside, plan_server
from fumehood.planner.trusted import trusted_paths
from fumehood.policy import Policy
from fumehood.workspace.files.host import identity

LULL = 0.01  # a launch occupies the supervisor, so while there is stock it waits for a gap this long
RECENT = 1.0  # for how long a plan that holds none of the user's files or variables stands for a new one


class Spare(Sandbox):
    """Remembers what it was made from, so that it can tell when a new one would differ."""

    used = waited = False

    def __init__(self, policy: Policy, workspace: str | None, **options: Any) -> None:
        self._surroundings = None
        with contextlib.suppress(FumehoodError, OSError):  # starting will say what is wrong
            self._surroundings = surroundings(policy, workspace, state_folder())  # before any of it is read
        super().__init__(policy, workspace, **options)

    def _plan(self, policy: Policy, workspace: str | None, events: Path | None) -> messages.Proceed:
        proceed = super()._plan(policy, workspace, events)
        self._inputs, self._planned = (policy, workspace, self._state_folder), proceed.plan
        # Before the mounts are made, so that no change falls between the two.
        self._granted = granted(proceed.plan)
        self.planned_at = time.monotonic()
        # Then the plan rests on the system and the toolchains alone.
        self._bare = workspace is None and policy == Policy(limits=policy.limits, audit=policy.audit)
        return proceed

    def is_current(self, newest: "Spare") -> bool:
        """A file that `hide` now matches changes the plan. A folder that was replaced does not."""
        try:
            recent = self._bare and time.monotonic() - newest.planned_at < RECENT
            return (
                self._link.alive()
                and self._planned == (newest._planned if recent else make_plan(*self._inputs))
                and self._granted == granted(self._planned)
                and self._surroundings == surroundings(*self._inputs)
            )
        except (FumehoodError, OSError):
            return False  # making a new one will say what is wrong

    def answers(self) -> bool:
        try:
            self.read_file("/")
        except FumehoodError as error:
            return isinstance(error, FileError)  # from init: that is no plain file
        return True

    def destroy(self) -> None:
        """The log of a sandbox that nobody was given tells of nothing, and goes too."""
        servers = list(self._servers.values())
        self.close()
        for box in [] if self.used else [self, *servers]:
            with contextlib.suppress(OSError):
                remove(log_path(self._state_folder, box.id))


def granted(plan: Plan | None) -> list[object]:
    return [identity(m.source) for m in plan.mounts if m.kind in ("read", "write")] if plan else []


def surroundings(policy: Policy, workspace: str | None, state: str) -> list[object]:
    """What a sandbox takes in as it starts, besides its plan."""
    found: list[object] = [umask()]
    found.append(dict(os.environ) if policy.network.mode == "proxy" else None)
    found += [file_version(t.path) for t in trusted_paths(policy) if t.kind in ("file", "secret", "store")]
    for name, service in policy.services.items():
        if service.command:
            environ = environment_beside(make_plan(policy, workspace, state))
            own, argv = plan_server(name, service, state, environ)
            plan = make_plan(own, None, state, environ=environ)
            found += [argv, plan, granted(plan)]
    return found


class Stock:
    """The ready sandboxes, and the thread that makes and destroys them. It does not keep the Pool alive."""

    def __init__(self, make: Callable[[], Spare], size: int) -> None:
        self.make, self.size, self.owner = make, size, os.getpid()
        self.ready: deque[Spare] = deque()
        self.lent: set[Spare] = set()
        self.chores: queue.SimpleQueue[Spare | None] = queue.SimpleQueue()  # one to destroy, or a nudge
        self.errors: deque[FumehoodError] = deque(maxlen=1)
        self.closed = False
        self.busy_at = 0.0
        self.making = 0  # callers that found no stock
        self.changed = threading.Condition()
        first = make()  # here, so that a policy that cannot be enforced raises at once
        self.ready.append(first) if size else first.destroy()
        self.thread = threading.Thread(target=self.work, name="fumehood-pool", daemon=True)
        self.thread.start()

    def take(self) -> Spare:
        if self.owner != os.getpid():
            raise SetupError("a pool belongs to the process that made it", "make one after the fork")
        self.busy_at = time.monotonic()
        while True:
            with self.changed:
                if self.closed:
                    raise SetupError("the pool is closed", "make a new one")
                if not self.ready:
                    self.making += 1
                    break
                newest, box = self.ready[-1], self.ready.popleft()
                self.lent.add(box)
            if box.is_current(newest):
                box.waited = True
                return box
            self.retire(box)
        try:
            self.lent.add(box := self.make())
            return box
        finally:
            with self.changed:
                self.making -= 1
                self.changed.notify_all()

    def top_up(self) -> None:
        self.chores.put(None)

    def retire(self, box: Spare) -> None:
        if self.size:
            self.chores.put(box)
        else:  # staged changes must be there when the call returns
            self.destroy(box)

    def destroy(self, box: Spare) -> None:
        try:
            box.destroy()
        except FumehoodError as error:
            self.errors.append(error)
        self.lent.discard(box)

    def work(self) -> None:
        failing = False  # then wait for a caller, who makes one and sees the error
        while not self.closed:
            wanted = len(self.ready) < self.size and not failing
            if not wanted:
                self.chores.put(self.chores.get())
            while len(self.ready) > self.size // 4 and time.monotonic() - self.busy_at < LULL:
                time.sleep(LULL)
            while not self.chores.empty():
                failing = False
                if box := self.chores.get():
                    self.destroy(box)
            if wanted and not self.closed:
                try:
                    self.ready.append(self.make())
                except (FumehoodError, OSError):
                    failing = True
        with self.changed:
            self.changed.wait_for(lambda: not self.making)
        for box in (*self.ready, *self.lent):
            self.destroy(box)
        self.ready.clear()

    def close(self) -> None:
        if self.owner == os.getpid():
            with self.changed:
                self.closed = True
            self.top_up()
            if threading.current_thread() is not self.thread:  # a finaliser runs on any thread
                self.thread.join()
