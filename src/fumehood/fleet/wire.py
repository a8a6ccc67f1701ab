"""What passes between a fleet and its nodes: typed MessagePack, which Ray carries as plain bytes."""

import os
from typing import Any

import msgspec

from fumehood import errors
from fumehood.api.file_records import FileInfo
from fumehood.environment.base import Base
from fumehood.environment.snapshots.records import Record
from fumehood.ipc.messages import Failure
from fumehood.policy import Policy

MAX_LOG = 64 << 20  # a larger one stays on its node


class PoolSettings(msgspec.Struct):
    """A policy says where each secret is kept, never its value. Nothing of the caller's environment goes."""

    policy: Policy
    workspace: str | None
    size: int
    labels: dict[str, str]
    base: Base | None = None  # its layers, or the snapshot's, have been sent ahead
    snapshot: Record | None = None


class SealedLog(msgspec.Struct):
    content: bytes | None = None  # None if it was not kept, or is too large
    warning: str = ""


class NodeReply(msgspec.Struct):
    value: msgspec.Raw
    failure: Failure | None
    errno: int | None


def packed_info(info: FileInfo) -> list[Any]:
    """A name need not be UTF-8, so text goes as bytes."""
    return [os.fsencode(one) if isinstance(one, str) else one for one in msgspec.structs.astuple(info)]


def unpacked_info(fields: list[Any]) -> FileInfo:
    values: list[Any] = [os.fsdecode(one) if isinstance(one, bytes) else one for one in fields]
    return FileInfo(*values)


def pack(value: object, error: errors.FumehoodError | None = None) -> bytes:
    failure = Failure.of(error) if error else None
    encoded = msgspec.Raw(msgspec.msgpack.encode(value))
    return msgspec.msgpack.encode(NodeReply(encoded, failure, getattr(error, "errno", None)))


def unpack(data: bytes, kind: Any) -> Any:
    reply = msgspec.msgpack.decode(data, type=NodeReply)
    if not (failure := reply.failure):
        return msgspec.msgpack.decode(reply.value, type=kind)
    named = getattr(errors, failure.kind, None)  # by another machine, so it is checked
    is_error = isinstance(named, type) and issubclass(named, errors.FumehoodError)
    error = failure.error() if is_error else errors.SetupError(failure.message, failure.remedy)
    if isinstance(error, OSError):
        error.errno = reply.errno
    raise error
