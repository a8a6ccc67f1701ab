"""Where a sandbox's cgroups may be made: FUMEHOOD_CGROUP, the caller's own v1 cgroups, or a systemd scope."""

import functools
import os
import struct
import time
from typing import TYPE_CHECKING

from fumehood.errors import SetupError
from fumehood.kernel import cgroup
from fumehood.kernel.cgroup import UNIFIED, Cgroup

if TYPE_CHECKING:
    import socket

CONTROLLERS = ("memory", "pids", "cpu")
RUN = "/run"
SCOPE_TIMEOUT = 3.0  # seconds, for all of the talk with systemd
MAX_MESSAGE = 1 << 20  # the replies are some hundred bytes; this leaves room for signals in between
NAME_A_CGROUP = "set FUMEHOOD_CGROUP to an empty cgroup v2 folder that is delegated to you"


class Delegation:
    """For each controller, the cgroup under which sandboxes go; and why any other is missing."""

    def __init__(self, parents: dict[str, Cgroup], cause: str = "", remedy: str = "") -> None:
        self.parents = parents
        self.cause = cause
        self.remedy = remedy
        self.pending = False  # `parents` is a forecast until acquire() has run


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
    """Makes find()'s forecast real, once. `pids` are this process and its launcher."""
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
        time.sleep(min(0.001, _time_left(deadline)))
    scope = cgroup.own().get(UNIFIED)
    if scope is None:
        raise OSError("the scope lies outside the mounted cgroup tree")
    # A cgroup cannot both hold processes and share out controllers, so ours step down into a leaf.
    leaf = scope.child("supervisor")
    os.mkdir(leaf.folder)
    for pid in pids:
        leaf.write("cgroup.procs", pid)
    return scope


def start_scope(path: str, unit: str, pids: list[int], deadline: float) -> None:
    """Calls systemd's StartTransientUnit over D-Bus. Any failure is an OSError."""
    import socket

    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_time_left(deadline))
        peer.connect(path)
        if not struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]:
            raise OSError("it runs in another PID namespace, where our process numbers mean other processes")
        peer.sendall(b"\0AUTH EXTERNAL %b\r\nBEGIN\r\n" % str(os.geteuid()).encode().hex().encode())
        line = b""
        while not line.endswith(b"\n") and len(line) < 256:
            line += _receive(peer, 1, deadline)
        if not line.startswith(b"OK "):
            raise OSError("it did not accept our user ID")
        if not path.endswith("/private"):  # a bus wants a greeting; systemd's own socket has no bus behind it
            _call(peer, _method(1, "org.freedesktop.DBus", "", "Hello"), deadline)
        body = _scope_arguments(unit, pids)
        start = _method(
            2, "org.freedesktop.systemd1", ".Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", body
        )
        _call(peer, start, deadline)


def _pad(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def _string(text: str) -> bytes:
    return struct.pack("<I", len(text)) + text.encode("ascii") + b"\0"


def _signature(text: str) -> bytes:
    return bytes([len(text)]) + text.encode("ascii") + b"\0"


def _structs(items: list[bytes]) -> bytes:
    """Each starts on a multiple of 8, and the padding after the last is no part of the array."""
    return b"".join(_pad(item, 8) for item in items[:-1]) + items[-1]


def _scope_arguments(unit: str, pids: list[int]) -> bytes:
    settings = [
        ("PIDs", "au", struct.pack(f"<I{len(pids)}I", 4 * len(pids), *pids)),
        ("Delegate", "b", struct.pack("<I", 1)),
        ("TasksMax", "t", b"\xff" * 8),  # each sandbox has its own limit; systemd's would cap their sum
        ("CollectMode", "s", _string("inactive-or-failed")),
    ]
    array = _structs(
        [
            _pad(_string(name) + _signature(kind), 8 if kind == "t" else 4) + value
            for name, kind, value in settings
        ]
    )
    body = _pad(_pad(_string(unit), 4) + _string("fail"), 4)
    body = _pad(body + struct.pack("<I", len(array)), 8) + array
    return _pad(_pad(body, 4) + bytes(4), 8)  # ends with an empty array of further units


def _method(serial: int, service: str, suffix: str, member: str, kinds: str = "", body: bytes = b"") -> bytes:
    fields = [
        b"\x01\x01o\0" + _string("/" + service.replace(".", "/")),  # object
        b"\x02\x01s\0" + _string(service + suffix),  # interface
        b"\x03\x01s\0" + _string(member),
        b"\x06\x01s\0" + _string(service),  # destination
        b"\x08\x01g\0" + _signature(kinds),
    ]
    array = _structs(fields)
    # Little-endian, a method call, no flags, protocol 1. Our connection may be what starts a user's bus, and
    # with NO_AUTO_START that would refuse the call instead of holding it until systemd has joined.
    return _pad(b"l\x01\x00\x01" + struct.pack("<III", len(body), serial, len(array)) + array, 8) + body


def _call(peer: "socket.socket", message: bytes, deadline: float) -> None:
    """One call is out at a time, so the first return or error is its answer. Signals are skipped."""
    peer.sendall(message)
    while True:
        head = _receive(peer, 16, deadline)
        order = "<" if head.startswith(b"l") else ">"
        body_size, _, fields_size = struct.unpack(f"{order}III", head[4:])
        fields_size += -fields_size % 8
        if head[:1] not in b"lB" or fields_size + body_size > MAX_MESSAGE:
            raise OSError("its reply is not a D-Bus message of a sane size")
        body = _receive(peer, fields_size + body_size, deadline)[fields_size:]
        if head[1] == 2:
            return
        if head[1] == 3:
            raise OSError(body[4:304].partition(b"\0")[0].decode(errors="replace") or "it refused")


def _receive(peer: "socket.socket", size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        peer.settimeout(_time_left(deadline))
        if not (chunk := peer.recv(size - len(data))):
            raise OSError("it closed the connection")
        data += chunk
    return data


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left
