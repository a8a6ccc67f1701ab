"""Starting a program in a session of its own."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from typing import Any, AnyStr

_SETSIGDEF, _SETSIGMASK, _SETSID = 0x4, 0x8, 0x80
_OPAQUE = 1024  # bytes: more than any C library's spawn attributes or file actions take
_ADD = {os.POSIX_SPAWN_OPEN: "addopen", os.POSIX_SPAWN_CLOSE: "addclose", os.POSIX_SPAWN_DUP2: "adddup2"}


def posix_spawn(
    path: AnyStr, argv: list[AnyStr], env: Mapping[Any, Any], actions: Sequence[Any], reset: Iterable[int]
) -> int:
    """The program starts with no signal blocked, and with the default action for those in `reset`."""
    try:
        return os.posix_spawn(
            path, argv, env, file_actions=actions, setsid=True, setsigmask=(), setsigdef=reset
        )
    except NotImplementedError:
        # This Python was built for a C library without POSIX_SPAWN_SETSID, as conda's are, but the one
        # that it runs on has it. Python has checked the arguments by now, so none holds a NUL.
        return _through_libc(path, argv, env, actions, reset)


def _through_libc(
    path: AnyStr, argv: list[AnyStr], env: Mapping[Any, Any], actions: Sequence[Any], reset: Iterable[int]
) -> int:
    import ctypes  # late, as most Pythons never get here; init, which can load nothing, has both already

    from fumehood.kernel.libc import libc

    def call(name: str, *arguments: object) -> None:
        if code := getattr(libc, name)(*arguments):
            raise OSError(code, os.strerror(code), path)

    def strings(items: list[bytes]) -> object:
        return (ctypes.c_char_p * (len(items) + 1))(*items, None)

    pid = ctypes.c_int()
    files, attributes = (ctypes.c_long * (_OPAQUE // 8))(), (ctypes.c_long * (_OPAQUE // 8))()
    call("posix_spawnattr_init", attributes)
    call("posix_spawnattr_setflags", attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)
    call("posix_spawnattr_setsigmask", attributes, bytes(128))
    call("posix_spawnattr_setsigdefault", attributes, sum(1 << n - 1 for n in reset).to_bytes(128, "little"))
    call("posix_spawn_file_actions_init", files)
    try:
        for kind, *values in actions:
            encoded = [value if isinstance(value, int) else os.fsencode(value) for value in values]
            call(f"posix_spawn_file_actions_{_ADD[kind]}", files, *encoded)
        words = strings([os.fsencode(word) for word in argv])
        variables = strings([os.fsencode(name) + b"=" + os.fsencode(value) for name, value in env.items()])
        call("posix_spawn", ctypes.byref(pid), os.fsencode(path), files, attributes, words, variables)
    finally:
        libc.posix_spawn_file_actions_destroy(files)
    return pid.value
