"""The launcher: a small, clean process that clones itself into each sandbox's init.

It is started with an empty environment and never sees a plan, so one sandbox's init holds nothing of the
caller's or of another sandbox's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import time

from fumehood.ipc import forkserver
from fumehood.kernel import namespaces
from fumehood.kernel.process import close_all_but
from fumehood.launch import confine, init


def main() -> None:
    reader = forkserver.begin()
    os.environ.clear()
    if os.geteuid() == 0:
        try:  # noqa: SIM105
            os.setgroups([])
        except PermissionError:
            pass  # root of a user namespace that pins its groups, like any unprivileged caller
    host = confine.Host()
    host.title.set(b"fumehood-launcher")
    cgroup_prefixes: list[str] = []
    gc.freeze()  # or the collector would dirty, and so copy, every page in every init
    for payload, fds in forkserver.requests(reader):
        kind, argument = marshal.loads(payload)
        if kind == "init":
            clone_init(argument, fds[0], host)
        elif kind == "keeper":
            from fumehood.launch.landlocked import keeper

            keeper.start(fds[0], host.title)
        elif kind == "remounter":
            from fumehood.launch import remounter

            remounter.start(fds[0], host.title)
        elif kind == "cgroups":
            cgroup_prefixes = argument
    remove_cgroups(cgroup_prefixes)
    close_all_but()  # whoever reads the caller's standard error need not wait for our memory to be freed
    os._exit(0)


def clone_init(private_network: bool, fd: int, host: confine.Host) -> None:
    # Init makes the mount and cgroup namespaces itself, when it has a plan and a cgroup.
    names = ("user", "pid", "ipc", "uts", "net") if private_network else ("user", "pid", "ipc", "uts")
    sock = _socket.socket(fileno=fd)
    try:
        pid = namespaces.clone(sum(map(namespaces.FLAGS.__getitem__, names)))
    except OSError as error:
        init.report_failure(sock, "clone", error)
    else:
        if pid == 0:
            try:
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                init.main(sock, host, private_network)
            finally:
                os._exit(0)
    sock.close()


def remove_cgroups(prefixes: list[str]) -> None:
    """The supervisor is gone. Each init sees that too and exits; then what it was limited by can go."""
    for _ in range(1000):
        busy = False
        for prefix in prefixes:
            parent, start = os.path.split(prefix)
            for name in os.listdir(parent) if os.path.isdir(parent) else ():
                try:
                    if name.startswith(start):
                        os.rmdir(f"{parent}/{name}")
                except OSError:
                    busy = True
        if not busy:
            return
        time.sleep(0.01)
