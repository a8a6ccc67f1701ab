"""The supervisor's end of the launcher, which forks each init, keeper and remounter."""

import _socket
import marshal

from fumehood.ipc import wire
from fumehood.ipc.forkserver import ForkServer


class Launcher(ForkServer):
    def __init__(self) -> None:
        super().__init__("launch.server", site=False)
        self.cgroup_prefixes: set[str] = set()
        self.root_folders: list[str] = []

    def start(self) -> _socket.socket:
        sock = super().start()
        if self.cgroup_prefixes:
            wire.send(sock, self._cleanup_request())
        if self.root_folders:
            wire.send(sock, marshal.dumps(("roots", self.root_folders)))
        return sock

    def fork_child(self, kind: str, argument: object = None) -> _socket.socket:
        """The socket to a new process of that kind. launch/server.py lists the kinds."""
        return self.fork(marshal.dumps((kind, argument)))  # type: ignore[arg-type]

    def register_cleanup(self, cgroups: list[str]) -> None:
        """Has the launcher remove cgroups like these, should the supervisor be killed."""
        prefixes = {folder.rpartition("sb_")[0] for folder in cgroups}
        if not prefixes <= self.cgroup_prefixes:
            self.cgroup_prefixes |= prefixes
            self.send(self._cleanup_request())

    def register_roots(self, folder: str) -> None:
        """Has the launcher remove the upper folders there that the supervisor leaves when it ends."""
        if folder not in self.root_folders:
            self.root_folders.append(folder)
            self.send(marshal.dumps(("roots", self.root_folders)))

    def _cleanup_request(self) -> bytes:
        return marshal.dumps(("cgroups", list(self.cgroup_prefixes)))
