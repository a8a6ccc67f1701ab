"""The life of one worker: confine itself, say so, read one call, answer it."""

import contextlib
import os
import struct
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import BuiltinImporter, FrozenImporter
from types import ModuleType

from fumehood.api.isolate import confine, naming, plain
from fumehood.kernel.libc import prctl
from fumehood.kernel.process import close_all_but

HEADER = struct.Struct("<cI")  # the kind of message, and the size of the plain data that follows
CALL, READY, UNCONFINED, MISSING = b"c", b"r", b"u", b"?"
RETURNED, RAISED, DENIED, LATE_IMPORT, NOT_PLAIN, NO_MEMORY = b"=", b"!", b"d", b"i", b"p", b"m"
MAX_TEXT = 300  # of an error; enough for a parser to say what it expected, and where
PR_SET_PDEATHSIG, SIGKILL = 1, 9


class NoImports:
    """Stands in for the path finder, to say why an import fails."""

    refused = ""

    def find_spec(self, name: str, *_: object) -> None:
        self.refused = name
        raise ModuleNotFoundError(f"cannot import {name} in an isolated function", name=name)


def run(module: ModuleType, channel: int, server: int, limits: dict[int, int]) -> None:
    try:
        prctl(PR_SET_PDEATHSIG, SIGKILL)  # it follows the parent thread, which here is the server's main one
        if os.getppid() != server:
            return
        os.set_blocking(channel, True)
        close_all_but(channel)
        for fd in {0, 1, 2} - {channel}:
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        close_all_but(0, 1, 2, channel)
        confine.confine(limits)
    except OSError as error:
        send(channel, UNCONFINED, plain.encode(str(error)))
        return
    send(channel, READY, plain.encode(None))
    try:
        kind, data = answer(module, channel)
    except MemoryError:
        kind, data = NO_MEMORY, None
    send(channel, kind, data or plain.encode(""))  # out here, the traceback has let go of the memory


def answer(module: ModuleType, channel: int) -> tuple[bytes, bytearray | None]:
    read = partial(os.read, channel)
    _, size = HEADER.unpack(read_exactly(read, HEADER.size))
    name, args, kwargs = plain.decode(read_exactly(read, size))
    if not callable(function := naming.find(module, name)):
        return MISSING, None
    imports = NoImports()
    sys.meta_path[:] = [BuiltinImporter, FrozenImporter, imports]
    try:
        result = function(*args, **kwargs)
    except MemoryError:
        raise
    except BaseException as error:
        # An unknown codec is a failed import too. A KeyError, which is also a LookupError, is not.
        if imports.refused and (isinstance(error, ImportError) or type(error) is LookupError):
            return LATE_IMPORT, plain.encode(imports.refused[:MAX_TEXT])
        text = describe(error, getattr(module, "__file__", None))
        return DENIED if isinstance(error, PermissionError) else RAISED, plain.encode(text)
    try:
        return RETURNED, plain.encode(result)
    except plain.NotPlainError as error:
        return NOT_PLAIN, plain.encode(str(error))


def describe(error: BaseException, file: str | None) -> str:
    """With the last line that it passed through in the function's own file."""
    text, place, step = type(error).__name__, "", error.__traceback__
    with contextlib.suppress(Exception):
        text += f": {error}" if str(error) else ""
    while step:
        if step.tb_frame.f_code.co_filename == file:
            place = f" ({os.path.basename(file)}, line {step.tb_lineno})"
        step = step.tb_next
    return text[: MAX_TEXT - len(place)] + place


def read_exactly(read: Callable[[int], bytes], size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := read(min(size - len(data), 1 << 18))):
            raise EOFError
        data += chunk
    return data


def send(channel: int, kind: bytes, data: bytearray) -> None:
    os.write(channel, HEADER.pack(kind, len(data)))
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(channel, rest) :]
