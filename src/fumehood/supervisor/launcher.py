"""Starts the launcher, and asks it for inits."""

import _socket
import marshal
import os
import select

from fumehood.launch import wire
from fumehood.launch.spawn import spawn_python


class Launcher:
    def __init__(self) -> None:
        self.cgroup_prefixes: set[str] = set()
        self.launches = 0
        self.spare: _socket.socket | None = None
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
            os.waitpid(self.pid, 0)
            self.start()
            wire.send(self.sock, payload, fds)

    def launch(self, private_network: bool) -> _socket.socket:
        """The socket to a new init, which waits there for its plan."""
        self.launches += 1
        if private_network and self.spare:
            spare, self.spare = self.spare, None
            hangups = select.poll()
            hangups.register(spare, 0)
            if not hangups.poll(0):
                return spare
            spare.close()
        return self.clone(private_network)

    def clone(self, private_network: bool) -> _socket.socket:
        ours, theirs = _socket.socketpair()
        try:
            self.tell("launch", private_network, theirs.fileno())
        finally:
            theirs.close()
        return ours

    def get_ahead(self) -> None:
        """For a caller that launches again and again, the next clone is made while this one mounts.

        It has only empty namespaces: no plan, no mounts, no limits.
        """
        if self.launches > 1 and not self.spare:
            self.spare = self.clone(private_network=True)

    def answer_for(self, cgroups: list[str]) -> None:
        """Has the launcher remove cgroups like these, should the supervisor be killed."""
        prefixes = {folder.rpartition("sb_")[0] for folder in cgroups}
        if not prefixes <= self.cgroup_prefixes:
            self.cgroup_prefixes |= prefixes
            self.tell("cgroups", list(self.cgroup_prefixes))
