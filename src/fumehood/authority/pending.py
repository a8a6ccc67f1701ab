"""The files of calls that wait for an answer: listing them, and answering one.

Each is `approvals/ID.OWNER` in the state folder, which no sandbox sees. Its first line is the request, and
its asker holds a lock on it. Answers are appended, so the kernel puts them in order: the second line
counts, and every later one knows that it came late.
"""

import fcntl
import hashlib
import os
import pwd
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec

from fumehood.errors import FumehoodError
from fumehood.evidence.state import cause, remove
from fumehood.model import Action, Record, timestamp

SCHEMA = 1
MAX_REQUEST = 64 << 20  # room for a large diff; what cannot be shown in full is not asked
MAX_REASON = 1000  # characters; it goes into the log
MAX_ANSWER = 16 << 10  # bytes: the longest reason, with every character escaped
SEE_APPROVALS = "`fumehood approvals` lists the calls that wait"
TOO_LATE = "a call that is made again asks again; " + SEE_APPROVALS


class NoScopeError(FumehoodError):
    """An answer for the rest of the run, to a call that offers none. The call still waits."""


class ForRun(Record, frozen=True):
    """What `WaitingCall.for_run` gives."""

    approved: bool
    reason: str = ""


class WaitingCall(Record, frozen=True, kw_only=True):
    """A call that waits. `action`, `resource` and `attributes` are those of the first of `actions`.

    `scope` says which calls an answer for the rest of the run would cover. With none, an answer counts once.
    """

    schema: int = SCHEMA
    id: str
    sandbox_id: str
    action: str
    resource: str
    attributes: dict[str, Any]
    actions: list[Action]
    rule: str | None
    principal: str | None
    tainted: bool
    shown: dict[str, Any]
    created: str
    expires: str
    scope: str | None = None

    def for_run(self, approved: bool, reason: str = "") -> ForRun:
        """For `on_ask` to return: an answer for the rest of the run, or for once if there is no `scope`."""
        return ForRun(approved, reason)

    def to_dict(self) -> dict[str, Any]:
        """The object that `fumehood approvals --json` lists."""
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data


class SchemaOnly(Record, frozen=True):
    schema: int


class Answer(Record, frozen=True):
    approved: bool
    by: str
    reason: str = ""
    via: str = ""  # how it came: a key of evidence.outcomes.CHANNELS. Empty if nobody answered
    for_run: bool = False


class StoredAnswer(Record, frozen=True):
    request: str  # the SHA-256 of the line that it answers
    answer: Answer


def reply_line(digest: str, answer: Answer) -> bytes:
    reason = answer.reason.encode(errors="backslashreplace").decode()[:MAX_REASON]
    return msgspec.json.encode(StoredAnswer(digest, msgspec.structs.replace(answer, reason=reason))) + b"\n"


def first_answer(fd: int, offset: int, digest: str) -> Answer | None:
    """The answer that counts, once all of it is there. Anything else in its place is a no."""
    line, newline, _ = os.pread(fd, MAX_ANSWER, offset).partition(b"\n")
    if not newline and len(line) < MAX_ANSWER:
        return None
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        reply = msgspec.json.decode(line, type=StoredAnswer)
        if reply.request == digest:
            return reply.answer
    return Answer(False, "error", "the answer was damaged, or was for another request")


def names(state: str) -> list[str]:
    try:
        return os.listdir(f"{state}/approvals")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise FumehoodError(f"cannot list approvals: {cause(error)}", f"check {state}/approvals") from None


def names_of(state: str, owner: str) -> set[str]:
    return {name for name in names(state) if name.startswith("ap_") and name.endswith(f".{owner}")}


def open_question(path: str) -> BinaryIO:
    """A pipe in its place must not stall the listing."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def is_held(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def sweep(state: str) -> None:
    """Removes what dead askers left, since it holds bodies."""
    for name in names(state):
        path = f"{state}/approvals/{name}"
        with suppress(OSError), open_question(path) as file:
            # A draft is not locked yet in the instant after it is made.
            should_be_held = name.startswith("ap_") or os.fstat(file.fileno()).st_mtime < time.time() - 60
            if should_be_held and not is_held(file):
                remove(path)


def parse(line: bytes, path: str) -> WaitingCall:
    try:
        if msgspec.json.decode(line, type=SchemaOnly).schema > SCHEMA:
            raise FumehoodError(f"{path} was written by a newer Fumehood", "answer it with that version")
        request = msgspec.json.decode(line, type=WaitingCall)
        # The supervisor names the file. A broker writes the line, and must not speak for another's call.
        if os.path.basename(path) != f"{request.id}.{request.sandbox_id}":
            raise ValueError
        return request
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise FumehoodError(f"{path} is damaged", "remove it; the call will time out") from None


def read(state: str, name: str) -> WaitingCall | None:
    """The request, if it still waits."""
    path = f"{state}/approvals/{name}"
    try:
        with open_question(path) as file:
            if not is_held(file):
                return None
            request = parse(file.readline(MAX_REQUEST), path)
            return None if file.read(1) or request.expires <= timestamp() else request
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FumehoodError(f"cannot read {path}: {cause(error)}", "check its permissions") from None


def still_waits(state: str, request: WaitingCall) -> bool:
    """Without parsing it again: its file is locked, and no answer follows its one line."""
    with suppress(OSError), open_question(f"{state}/approvals/{request.id}.{request.sandbox_id}") as file:
        file.readline(MAX_REQUEST)
        return is_held(file) and not file.read(1) and request.expires > timestamp()
    return False


def waiting(state: str, on_damaged: Callable[[FumehoodError], object] = bool) -> list[WaitingCall]:
    """Every call that waits, the oldest first. One that cannot be read is left out, and will time out."""
    sweep(state)
    found = []
    for name in names(state):
        try:
            if name.startswith("ap_") and (request := read(state, name)):
                found.append(request)
        except FumehoodError as error:
            on_damaged(error)
    return sorted(found, key=lambda request: request.created)


def this_user() -> str:
    """From the kernel and the user database: variables such as USER say whatever they are told to."""
    uid = os.getuid()
    try:
        return f"{pwd.getpwuid(uid).pw_name} (uid {uid})"
    except KeyError:
        return f"uid {uid}"


def find(state: str, id: str) -> str:
    if id == "last":
        raise FumehoodError(
            "`last` cannot name an approval: a newer call could take its place", SEE_APPROVALS
        )
    if not (isinstance(id, str) and id.isascii() and id.isidentifier() and id.startswith("ap_") and id[3:]):
        raise FumehoodError(f"{id!r} is not an approval's ID, such as ap_3f9c", SEE_APPROVALS)
    sweep(state)
    found = sorted(name for name in names(state) if name.startswith(id))
    if not found:
        raise FumehoodError(f"no waiting call matches {id}: it may be answered, expired or ended", TOO_LATE)
    if len(found) > 1:
        some = ", ".join(name.partition(".")[0] for name in found[:3]) + (", ..." if found[3:] else "")
        raise FumehoodError(f"{id} is ambiguous: it matches {some}", "give more of the ID")
    return found[0]


def give(state: str, id: str, answer: Answer) -> WaitingCall:
    """Answers the call whose ID starts with `id`, or raises if this is not the answer that counts."""
    if not isinstance(answer.reason, str) or len(answer.reason) > MAX_REASON:
        raise FumehoodError(f"a reason is text of at most {MAX_REASON} characters", "give a shorter one")
    if not isinstance(answer.for_run, bool):
        raise FumehoodError("for_run must be True or False", "leave it out to answer once")
    path = f"{state}/approvals/{find(state, id)}"
    try:
        with open(fd := os.open(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW), "rb") as file:
            line = file.readline(MAX_REQUEST)
            request, digest = parse(line, path), hashlib.sha256(line).hexdigest()
            if request.expires <= timestamp():
                raise FumehoodError(f"too late: {request.id} has expired", TOO_LATE)
            if answer.for_run and request.scope is None:
                raise NoScopeError(
                    f"{request.id} has no scope, so it can be answered only once",
                    "answer it for this call alone",
                )
            reply = reply_line(digest, answer)
            if os.write(fd, reply) < len(reply):
                raise FumehoodError(f"cannot answer {request.id}: the disk is full", f"make room in {state}")
            if os.lseek(fd, 0, os.SEEK_CUR) == len(line) + len(reply):
                return request
            first = first_answer(fd, len(line), digest) or Answer(False, "error")
    except FileNotFoundError:
        raise FumehoodError(f"too late: {id} no longer waits", TOO_LATE) from None
    except OSError as error:
        raise FumehoodError(f"cannot answer {id}: {cause(error)}", f"check {path}") from None
    outcome = "approved" if first.approved else "denied"
    raise FumehoodError(f"too late: {request.id} was already {outcome} by {first.by}", TOO_LATE)
