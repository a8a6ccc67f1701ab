"""What the command of a started sandbox has printed: the bytes as they came, in files `output/ID.N`.

When a file is full the next begins, and the one before it goes. So the newest output is always kept.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from fumehood.evidence.state import checked_id, create, remove

FOLLOW_SECONDS = 0.05
CHUNK = 1 << 16


def output_folder(state: str) -> str:
    return f"{state}/output"


def part_path(state: str, sandbox_id: str, number: int) -> str:
    return f"{output_folder(state)}/{checked_id(sandbox_id)}.{number}"


def parts(state: str, sandbox_id: str) -> list[int]:
    """The numbers of the files that there are, in order."""
    try:
        names = [name.partition(".") for name in os.listdir(output_folder(state))]
    except FileNotFoundError:
        return []
    return sorted(int(number) for id, _, number in names if id == sandbox_id and number.isdecimal())


def remove_output(state: str, sandbox_id: str) -> None:
    for number in parts(state, sandbox_id):
        remove(part_path(state, sandbox_id, number))


class OutputWriter:
    def __init__(self, state: str, sandbox_id: str, most: int) -> None:
        """At most `most` bytes are on the disk, and at least half as many of the latest."""
        self.state, self.id, self.part_size = state, sandbox_id, max(most // 2, 1)
        self.number = self.size = 0
        self.fd = create(part_path(state, sandbox_id, 0), os.O_EXCL)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self.size == self.part_size:
                self.begin_next()
            written = os.write(self.fd, rest[: self.part_size - self.size])
            self.size, rest = self.size + written, rest[written:]

    def begin_next(self) -> None:
        remove(part_path(self.state, self.id, self.number - 1))
        fd = create(part_path(self.state, self.id, self.number + 1), os.O_EXCL)
        os.close(self.fd)
        self.fd, self.number, self.size = fd, self.number + 1, 0

    def close(self) -> None:
        os.close(self.fd)


def read_output(state: str, sandbox_id: str, is_growing: Callable[[], bool]) -> Iterator[bytes | None]:
    """Waits for more as long as `is_growing`. None stands for output that is no longer kept."""
    wanted = 0
    while True:
        may_grow = is_growing()  # before the look, so that the last bytes are not missed
        if later := [number for number in parts(state, sandbox_id) if number >= wanted]:
            with suppress(FileNotFoundError), open(part_path(state, sandbox_id, later[0]), "rb", 0) as file:
                if later[0] > wanted:
                    yield None
                wanted, is_complete = later[0] + 1, False
                while not is_complete:
                    is_complete = not is_growing() or max(parts(state, sandbox_id), default=0) >= wanted
                    yield from iter(lambda: file.read(CHUNK), b"")
                    time.sleep(0 if is_complete else FOLLOW_SECONDS)
        elif may_grow:
            time.sleep(FOLLOW_SECONDS)
        else:
            return
