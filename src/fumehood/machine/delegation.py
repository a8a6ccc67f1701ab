"""Where a sandbox's cgroups may be made: FUMEHOOD_CGROUP, the caller's own v1 cgroups, or a systemd scope."""

import functools
import os
import time

from fumehood.errors import SetupError
from fumehood.kernel import cgroup
from fumehood.kernel.cgroup import UNIFIED, Cgroup

CONTROLLERS = ("memory", "pids", "cpu")
RUN = "/run"
SCOPE_TIMEOUT = 3.0  # seconds, for all of the talk with systemd
NAME_A_CGROUP = "set FUMEHOOD_CGROUP to an empty cgroup v2 folder that is delegated to you"


class Delegation:
    """For each controller, the cgroup under which sandboxes go; and why any other is missing."""

    def __init__(self, parents: dict[str, Cgroup], cause: str = "", remedy: str = "") -> None:
        self.parents = parents
        self.cause = cause
        self.remedy = remedy
        self.pending = False  # `parents` is a prediction until `acquire` has run


_found: dict[str | None, Delegation] = {}


@functools.cache
def origin() -> dict[str, Cgroup]:
    """The caller's own cgroups, as they were before any move into a scope."""
    return cgroup.own()


def find(cgroup_root: str | None) -> Delegation:
    """What this process has, or would get from acquire(). Changes nothing."""
    cgroup_root = cgroup_root or None
    if cgroup_root not in _found:
        _found[cgroup_root] = _named(cgroup_root) if cgroup_root else _discovered()
    return _found[cgroup_root]


def acquire(cgroup_root: str | None, pids: list[int]) -> None:
    """Enables the controllers that `find` predicted, once. `pids` are this process and its launcher."""
    found = find(cgroup_root)
    if not found.pending:
        return
    if cgroup_root:
        try:
            _enable(next(iter(found.parents.values())))
        except OSError as error:
            raise _unusable(cgroup_root, f"cannot enable its controllers: {error.strerror}") from None
    else:
        try:
            found.parents = _enable(_enter_scope(pids))
        except OSError as error:
            # Not an error yet: a stated limit is refused with this cause; a default names what it got.
            found.parents = {}
            found.cause = f"systemd gave no delegated scope ({error})"
    found.pending = False


def _offered(group: Cgroup) -> dict[str, Cgroup]:
    names = group.read("cgroup.controllers").split() if group.has("cgroup.controllers") else []
    return {name: group for name in CONTROLLERS if name in names}


def _enable(group: Cgroup) -> dict[str, Cgroup]:
    parents = _offered(group)
    enabled = group.read("cgroup.subtree_control").split()
    if missing := [f"+{name}" for name in parents if name not in enabled]:
        group.write("cgroup.subtree_control", " ".join(missing))
    return parents


def _unusable(root: str, cause: str, remedy: str = f"{NAME_A_CGROUP}, or unset it") -> SetupError:
    return SetupError(f"cannot use FUMEHOOD_CGROUP={root}: {cause}", remedy)


def _named(root: str) -> Delegation:
    group = cgroup.unified_at(root) if root.startswith("/") and "\0" not in root else None
    if group is None:
        raise _unusable(root, "it is not the absolute path of a cgroup v2 folder")
    if not os.access(group.folder, os.W_OK | os.X_OK):
        raise _unusable(root, "you may not make cgroups in it")
    enable = f"add the controller to {os.path.dirname(group.folder)}/cgroup.subtree_control"
    found = Delegation(_offered(group), f"FUMEHOOD_CGROUP={root} does not offer it", enable)
    if not found.parents:
        raise _unusable(root, "it offers none of the memory, pids and cpu controllers")
    # Only the host's root cgroup, which has no type, may hold both processes and limited children.
    if group.has("cgroup.type") and group.read("cgroup.procs"):
        raise _unusable(root, "it holds processes", "move them to a child cgroup, or name an empty cgroup")
    # A move needs the right to write to the nearest cgroup that holds both of its ends.
    ours = cgroup.own().get(UNIFIED)
    shared = [folder for folder in group.lineage() if ours and folder in ours.lineage()]
    if not shared or not os.access(f"{shared[0]}/cgroup.procs", os.W_OK):
        remedy = "start the caller inside the same delegated subtree, for example in a child of that cgroup"
        raise _unusable(root, "you may not move processes there from the caller's cgroup", remedy)
    found.pending = True
    return found


def _discovered() -> Delegation:
    own = origin()
    if v1 := {name: own[name] for name in CONTROLLERS if name in own}:
        parents = {name: group for name, group in v1.items() if os.access(group.folder, os.W_OK | os.X_OK)}
        remedy = "start the caller in a cgroup of that controller which it owns, on a writable mount"
        return Delegation(parents, "the caller may not make cgroups beneath its own (cgroup v1)", remedy)
    if UNIFIED not in own:
        return Delegation({}, "no cgroup file system is mounted", f"mount cgroup2, and {NAME_A_CGROUP}")
    uid = os.geteuid()
    if not _systemd_sockets():
        linger = f"start your systemd user manager (`loginctl enable-linger {uid}`), or " if uid else ""
        return Delegation(
            {}, "no cgroup is delegated, and systemd is not there to ask", linger + NAME_A_CGROUP
        )
    top = Cgroup(2, own[UNIFIED].mount, own[UNIFIED].mount, "/")
    manager = top.child(f"user.slice/user-{uid}.slice/user@{uid}.service") if uid else top
    drop_in = "set `Delegate=cpu memory pids` in a drop-in for user@.service, or " if uid else ""
    found = Delegation(_offered(manager), "systemd does not delegate it", drop_in + NAME_A_CGROUP)
    found.pending = bool(found.parents)
    return found


def _systemd_sockets() -> list[str]:
    """The service manager's own socket, then the bus that it listens on."""
    uid = os.geteuid()
    folder, bus = (f"{RUN}/user/{uid}", "bus") if uid else (RUN, "dbus/system_bus_socket")
    if not os.path.isdir(f"{folder}/systemd"):
        return []
    return [path for path in (f"{folder}/systemd/private", f"{folder}/{bus}") if os.access(path, os.W_OK)]


def _enter_scope(pids: list[int]) -> Cgroup:
    from fumehood.machine.systemd import start_scope, time_left

    unit = f"fumehood-{os.getpid()}-{os.urandom(4).hex()}.scope"
    deadline = time.monotonic() + SCOPE_TIMEOUT
    failure = OSError("its socket is gone")
    for path in _systemd_sockets():
        try:
            start_scope(path, unit, pids, deadline)
            break
        except OSError as error:
            failure = error
    else:
        raise failure
    # The reply only says that a job is queued. The kernel says when it has run.
    while not all(cgroup.membership(pid).get(UNIFIED, "").endswith(f"/{unit}") for pid in pids):
        time.sleep(min(0.001, time_left(deadline)))
    scope = cgroup.own().get(UNIFIED)
    if scope is None:
        raise OSError("the scope lies outside the mounted cgroup tree")
    # A cgroup cannot both hold processes and share out controllers, so our processes move to a leaf.
    leaf = scope.child("supervisor")
    os.mkdir(leaf.folder)
    for pid in pids:
        leaf.write("cgroup.procs", pid)
    return scope
