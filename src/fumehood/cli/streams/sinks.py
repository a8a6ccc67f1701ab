"""Where a command's output goes: a file or pipe, which gets every byte, or a terminal."""

import os
import select


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Sink:
    held = b""  # output that waits for the next write, which may be empty

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_mid_line = False

    def write(self, data: bytes) -> None:
        write_all(self.fd, data)
        if data:
            self.is_mid_line = not data.endswith(b"\n")

    def can_interject(self) -> bool:
        """Whether a message of Fumehood's can be written now without breaking the command's output."""
        return not self.is_mid_line

    def interject(self, lines: list[str]) -> None:
        write_all(self.fd, "".join(line + "\n" for line in lines).encode(errors="backslashreplace"))

    def release(self) -> None:
        """Called when the command ends or is suspended."""

    def resume(self) -> None:
        """Called when a suspended command continues."""
