"""The supervisor's end of a sandbox's remounter."""

import marshal
import os

from fumehood.errors import SetupError
from fumehood.ipc import wire
from fumehood.supervisor.launcher import Launcher

TIMEOUT_SECONDS = 5


class Remounter:
    """It has a process only while one may be needed at once."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.namespaces: list[int] = []  # the sandbox's user and mount namespaces
        self.reader: wire.Reader | None = None

    def start(self) -> wire.Reader:
        if not self.reader:
            self.reader = wire.Reader(self.launcher.fork_child("remounter"))
            self.reader.sock.settimeout(TIMEOUT_SECONDS)
            wire.send(self.reader.sock, b"", self.namespaces)
        return self.reader

    def mount(self, kind: str, target: str, source: str, is_dir: bool) -> int:
        """Returns an errno. It waits, since the file is exposed until then."""
        try:
            reader = self.start()
            wire.send(reader.sock, marshal.dumps((kind, target, source, is_dir)))
            return reader.receive()[0][0]
        except (OSError, EOFError) as error:
            self.stop()
            raise SetupError(
                f"the host replaced {target}, and it could not be mounted again: {error!r}", "run again"
            ) from None

    def stop(self) -> None:
        if self.reader:
            self.reader.close()
        self.reader = None

    def close(self) -> None:
        self.stop()
        while self.namespaces:
            os.close(self.namespaces.pop())
