"""What passes between a fleet and its nodes: typed MessagePack, which Ray carries as plain bytes."""

from typing import Any

import msgspec

from fumehood import errors
from fumehood.policy import Policy

MAX_LOG = 64 << 20  # a larger one stays on its node


class PoolSettings(msgspec.Struct):
    """A policy says where each secret is kept, never its value. Nothing of the caller's environment goes."""

    policy: Policy
    workspace: str | None
    size: int
    labels: dict[str, str]


class Log(msgspec.Struct):
    content: bytes | None = None  # None if it was not kept, or is too large
    warning: str = ""


class RemoteError(msgspec.Struct):
    kind: str
    message: str
    remedy: str
    errno: int | None

    def error(self) -> errors.FumehoodError:
        kind = getattr(errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, errors.FumehoodError)
        error: errors.FumehoodError = (kind if kind and known else errors.SetupError)(
            self.message, self.remedy
        )
        if isinstance(error, OSError):
            error.errno = self.errno
        return error


class Answer(msgspec.Struct):
    value: msgspec.Raw
    failure: RemoteError | None = None


def pack(value: object, error: errors.FumehoodError | None = None) -> bytes:
    failure = None
    if error:
        message, remedy = (text.encode(errors="replace").decode() for text in (error.message, error.remedy))
        failure = RemoteError(type(error).__name__, message, remedy, getattr(error, "errno", None))
    return msgspec.msgpack.encode(Answer(msgspec.Raw(msgspec.msgpack.encode(value)), failure))


def unpack(data: bytes, kind: Any) -> Any:
    answer = msgspec.msgpack.decode(data, type=Answer)
    if answer.failure:
        raise answer.failure.error()
    return msgspec.msgpack.decode(answer.value, type=kind)
