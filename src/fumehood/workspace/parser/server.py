"""The fork server for parser processes, and the life of one of them.

The server is a fresh interpreter with an empty environment, so no process inherits a key or a secret. It
loads every module first, because a confined process cannot. The server dies with its owner, a process with
the server, and git with the process.
"""

import _socket
import gc
import os
import signal
import subprocess  # noqa: F401
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, NoReturn

import msgspec

import fumehood.protocols.leaks  # noqa: F401
from fumehood.ipc import forkserver, wire
from fumehood.kernel.libc import prctl
from fumehood.kernel.pidfd import pidfd_open
from fumehood.kernel.process import Title, close_all_but
from fumehood.workspace.files.host import within_any
from fumehood.workspace.git import config_copies, gitconfig, gitindex, history, scripts
from fumehood.workspace.git.command import Git
from fumehood.workspace.git.ls_files import tracked
from fumehood.workspace.git.tracked import object_id
from fumehood.workspace.parser import calls, confine
from fumehood.workspace.sensitive import host_run

CALLS: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(reduce(or_, calls.Call.__subclasses__()))
SETUPS = msgspec.msgpack.Decoder(calls.Setup)
MAX_ERROR = 500  # characters
decode, encode = os.fsdecode, os.fsencode


def main() -> None:
    reader, title, server = forkserver.begin(), Title(), os.getpid()
    title.set(b"fumehood-forker parsers")
    os.chdir("/")
    os.dup2(0, 2)  # the caller's standard error is a file that could be written
    for length in (40, 64):  # OpenSSL opens files at a hash's first use
        object_id("blob", b"", length)
    gc.freeze()
    for _, fds in forkserver.requests(reader):
        if os.fork() == 0:
            title.set(b"fumehood-parser")
            _become_parser(fds[0], server)
        wire.close_all(fds)
    os._exit(0)


def _die_with(parent: int) -> None:
    prctl(confine.PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _become_parser(fd: int, server: int) -> NoReturn:
    try:
        _die_with(server)
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or git's exit status would be lost
        close_all_but(0, 1, 2, fd)
        os.set_blocking(fd, True)  # the owner's default socket timeout makes both ends non-blocking
        sock, pid = _socket.socket(fileno=fd), os.getpid()
        setup, git = SETUPS.decode(_receive(sock)), Git((), {})
        if access := setup.access:
            environ = {name: decode(value) for name, value in access.environ}
            git = Git(list(map(decode, access.untrusted)), environ, partial(_die_with, pid))
        try:
            pidfd = pidfd_open(pid)
            probes = confine.confine(access, setup.extra, git.program if access else None)
        except OSError as error:
            _send(sock, error)
            raise
        _send(sock, calls.Ready(pid, *probes), [pidfd])
        while True:
            call = CALLS.decode(_receive(sock))
            try:
                _send(sock, answer(call, git))
            except Exception as error:
                _send(sock, error)
    finally:
        os._exit(0)


def _receive(sock: _socket.socket) -> bytes:
    """Raises once the owner has hung up."""
    _, size = calls.HEADER.unpack(sock.recv(calls.HEADER.size, _socket.MSG_WAITALL))
    return sock.recv(size, _socket.MSG_WAITALL)


def _send(sock: _socket.socket, result: object, fds: Sequence[int] = ()) -> None:
    is_error = isinstance(result, Exception)
    text = (str(result) or repr(result))[:MAX_ERROR] if is_error else ""
    payload = text.encode(errors="replace") if is_error else msgspec.msgpack.encode(result)
    wire.send_some(sock, calls.HEADER.pack(is_error, len(payload)), fds)
    sock.sendall(payload)


def answer(call: object, git: Git) -> object:
    match call:
        case calls.ShownConfig(host, rewrites):
            return config_copies.shown(host, rewrites)
        case calls.FollowHost(common, copy, host, rewrites):
            return config_copies.follow_host(common, copy, host, rewrites)
        case calls.CarryBack(common, copy, host):
            return config_copies.carry_back(common, copy, host)
        case calls.WithChanges(common, copy, base):
            return config_copies.with_changes(common, copy, base)
        case calls.JudgeNewConfig(content, is_new_repository):
            return config_copies.judge_new(content, is_new_repository)
        case calls.CoreWorktree(configs):
            value = gitconfig.last_value(configs, "core.worktree")
            return None if value is None else encode(value)
        case calls.MayHoldSecret(config):
            return config_copies.may_hold_secret(config)
        case calls.IsHarmlessChange(before, now):
            return config_copies.is_harmless_change(before, now)
        case calls.IsLfsHook(content):
            return scripts.is_lfs_hook(content)
        case calls.WithoutCommands(todo):
            return scripts.without_commands(todo)
        case calls.IsRefreshedIndex(git_files, name, content):
            files = {decode(path): data for path, data in git_files.items()}
            index = gitindex.read(files.get, decode(name), files.get("config", b""))
            return gitindex.differs_only_in_status(index, content)
        case calls.RefValues(packed, loose):
            return history.ref_values(packed, loose)
        case calls.ReftableTips(git_dir):
            return history.reftable_tips(git, decode(git_dir))
        case calls.Ancestors(git_dir, tips):
            return list(_history(git, git_dir, *tips).commits)
        case calls.HasVersion(git_dir, tips, name, blob):
            past = _history(git, git_dir, *tips)
            return any(blob in past.versions(decode(name), commits) for commits in (tips, past.commits))
        case calls.IsOnSomeBranches(git_dir, tips, name):
            found = _history(git, git_dir, *tips).versions(decode(name), tips)
            return None in found and len(found) > 1
        case calls.CommittedControls(git_dir, new, old, top, named):
            is_control = partial(_is_control, decode(top), list(map(decode, named)))
            committed = history.committed(git, decode(git_dir), new, old, is_control)
            return [(encode(path), *blob) for path, blob in committed]
        case calls.TrackedFiles(git_dir, top, paths):
            chosen = None if paths is None else list(map(decode, paths))
            entries = tracked(git, decode(git_dir), decode(top), chosen)
            return {encode(path)[len(top) + 1 :]: entry for path, entry in entries.items()}
        case calls.ListFiles(git_dir, top, options, index_file):
            arguments = ("ls-files", "-z", *map(decode, options))
            return git.run(decode(git_dir), decode(top), *arguments, index=decode(index_file)).split(b"\0")
    raise TypeError(f"unknown call: {type(call).__name__}")


@lru_cache(maxsize=8)
def _history(git: Git, git_dir: bytes, *tips: str) -> history.History:
    return history.History(git, decode(git_dir), list(tips))


def _is_control(top: str, named: list[str], name: str) -> bool:
    return bool(host_run.reason(f"/{name}")) or within_any(f"{top}/{name}", named)
