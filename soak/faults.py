"""What goes wrong, and when. The seed fixes the order of the faults; the scheduler decides what they hit."""

import random
import time
from collections import Counter

from soak.disk import Disk
from soak.processes import descendants

# Cards in a deck. The rare ones take every running sandbox with them.
DECK = {
    "init": 8,
    "front": 8,
    "broker": 4,
    "front fork server": 2,
    "fork server": 3,
    "full disk": 1,
    "launcher": 1,
    "supervisor": 1,
}
FULL_SECONDS = 2


class Faults:
    def __init__(self, seed: int, every: int, at_once: int, disk: Disk, caller: int) -> None:
        self.order, self.aim = random.Random(seed), random.Random(seed)
        self.every, self.at_once, self.disk, self.caller = every, at_once, disk, caller
        self.done: Counter[str] = Counter()
        self.kinds: list[str] = []
        self.deck: list[str] = []
        self.waiting: list[str] = []  # until there is such a process
        self.due = every
        self.full_until: tuple[float, int] | None = None

    def spare(self, parts: tuple[str, ...]) -> None:
        """From now on all but these are fair game. A kind that has not happened yet comes first."""
        if (kinds := [kind for kind in DECK if kind not in parts]) != self.kinds:
            self.kinds, self.deck = kinds, [kind for kind in kinds if not self.done[kind]]

    def step(self, finished: int) -> None:
        """Call it often, with the number of sandboxes that have ended so far."""
        if self.full_until and (time.monotonic() > self.full_until[0] or finished > self.full_until[1]):
            self.pause()
        if finished >= self.due:
            self.due = finished + self.order.randint(1, 2 * self.every - 1)
            if not self.deck:
                self.deck = [kind for kind in self.kinds for _ in range(DECK[kind])]
                self.order.shuffle(self.deck)
            self.waiting.append(self.deck.pop())
            self.waiting = [kind for kind in self.waiting if not self.cause(kind, finished)]

    def cause(self, kind: str, finished: int) -> bool:
        if kind == "full disk":
            self.disk.fill()
            self.full_until = time.monotonic() + FULL_SECONDS, finished + self.at_once
        else:
            victims = [process for process in descendants(self.caller) if process.part == kind]
            if not victims or not self.aim.choice(victims).kill():
                return False
        self.done[kind] += 1
        return True

    def pause(self) -> None:
        self.disk.free()
        self.full_until = None
