"""Starts the launcher, and asks it for inits."""

import _socket
import marshal
import os
import select
import sys

import fumehood
from fumehood.launch import wire

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.abspath(fumehood.__file__)))


def spawn_python(
    module: str, flags: list[str], env: dict[str, str], *paths: str
) -> tuple[int, _socket.socket]:
    """Runs `main` of one of our modules in a fresh interpreter and session, with a socket as descriptor 3."""
    ours, theirs = _socket.socketpair()
    # This very copy of the package, but nothing that lies beside it in place of the standard library.
    boot = (
        "import sys;sys.path.insert(0,sys.argv[1]);import fumehood;sys.path[:]=sys.path[1:]+sys.argv[2:];"
        f"from fumehood.{module} import main;main()"
    )
    actions = [
        (os.POSIX_SPAWN_DUP2, theirs.fileno(), 3),
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
        (os.POSIX_SPAWN_DUP2, 0, 1),
    ]
    try:
        has_stderr = os.get_inheritable(2)
    except OSError:
        has_stderr = False
    if not has_stderr:  # or the child's next file would take that number
        actions.append((os.POSIX_SPAWN_DUP2, 0, 2))
    # -I keeps the working folder, which may be a workspace, off the module path.
    argv = [sys.executable, "-I", "-X", "utf8", *flags, "-c", boot, PACKAGE_PARENT, *paths]
    try:
        pid = os.posix_spawn(
            sys.executable,
            argv,
            env,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=range(1, 32),
        )
    except BaseException:
        ours.close()
        raise
    finally:
        theirs.close()
    return pid, ours


class Launcher:
    def __init__(self) -> None:
        self.cgroup_prefixes: set[str] = set()
        self.launches = 0
        self.spare: _socket.socket | None = None
        self.start()

    def start(self) -> None:
        # An interpreter may need LD_LIBRARY_PATH to start at all. Nothing else of the caller's goes in.
        env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        self.pid, self.sock = spawn_python("launch.server", ["-S"], env)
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
