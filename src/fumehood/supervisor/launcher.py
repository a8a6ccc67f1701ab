"""Starts the launcher, and asks it for inits."""

import _socket
import marshal
import os

from fumehood.ipc import wire
from fumehood.ipc.spawn import spawn_python


class Launcher:
    def __init__(self) -> None:
        self.cgroup_prefixes: set[str] = set()
        self.start()

    def start(self) -> None:
        self.pid, self.sock = spawn_python("launch.server", site=False)
        if self.cgroup_prefixes:
            self.tell("cgroups", list(self.cgroup_prefixes))

    def tell(self, kind: str, argument: object, *fds: int) -> None:
        payload = marshal.dumps((kind, argument))  # type: ignore[arg-type]
        try:
            wire.send(self.sock, payload, fds)
        except ConnectionError:
            self.sock.close()
            try:  # noqa: SIM105
                os.waitpid(self.pid, 0)
            except ChildProcessError:
                pass  # the command line started it, before it forked us
            self.start()
            wire.send(self.sock, payload, fds)

    def clone(self, private_network: bool) -> _socket.socket:
        """The socket to a new init, which waits there for its plan."""
        return self.order("launch", private_network)

    def order(self, kind: str, argument: object) -> _socket.socket:
        ours, theirs = _socket.socketpair()
        try:
            self.tell(kind, argument, theirs.fileno())
        finally:
            theirs.close()
        return ours

    def answer_for(self, cgroups: list[str]) -> None:
        """Has the launcher remove cgroups like these, should the supervisor be killed."""
        prefixes = {folder.rpartition("sb_")[0] for folder in cgroups}
        if not prefixes <= self.cgroup_prefixes:
            self.cgroup_prefixes |= prefixes
            self.tell("cgroups", list(self.cgroup_prefixes))
