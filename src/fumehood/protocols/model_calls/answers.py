"""Finds the IDs of what a call made, in its answer, as that streams.

An answer repeats much that the workload chose, such as metadata and a function's arguments. So IDs are taken
only from the places where the provider puts its own, and only after a call that makes something new.
"""

import re
from collections.abc import Iterator

import msgspec

from fumehood.protocols.model_calls.needs import MAX_NAME, inert

MAX_ANSWER = 8 * 1024 * 1024  # of a JSON answer, or of one event. The IDs in a larger one are missed
# By the end of the path that is posted to: the kind of thing that the answer's own ID names.
MAKES = {
    "responses": "response",
    "messages": "response",
    "interactions": "response",
    "chat/completions": "completion",
    "conversations": "conversation",
    "containers": "container",
    "vector_stores": "vector_store",
    "cachedContents": "cache",
    "files": "file",
}
# Not /vector_stores/ID/files, whose answer repeats the ID that it was given.
MAKING = re.compile(
    rf"(?:\A|/v\d\w*|/openai|/codex|/(?:locations|deployments)/[\w.-]+)/({'|'.join(MAKES)})\Z"
)
PLAIN = re.compile(r"[\w/.-]+")  # so that the server cannot take it for another


class Named(msgspec.Struct):
    id: str | None = None
    name: str | None = None
    container_id: str | None = None


class Item(Named):
    environment: Named | None = None


class Answer(Named):
    """An answer of any vendor, or one of its events."""

    output: list[Item] | None = None
    item: Item | None = None
    container: Named | None = None
    file: Named | None = None
    audio: Named | None = None
    choices: "list[Answer] | None" = None
    response: "Answer | None" = None
    message: "Answer | None" = None
    interaction: "Answer | None" = None
    delta: "Answer | str | None" = None


DECODER = msgspec.json.Decoder(Answer)


def made_at(path: str) -> str | None:
    """The kind of thing that a POST to this path makes."""
    found = MAKING.search(path) if PLAIN.fullmatch(path) else None
    return MAKES[found[1]] if found else None


def _ids(answer: Answer, kind: str) -> Iterator[tuple[str, str | None]]:
    yield kind, answer.name if kind == "cache" else answer.id
    if kind == "file" and answer.file and answer.file.name:
        yield kind, answer.file.name.removeprefix("files/")
    for item in [*(answer.output or ()), *filter(None, [answer.item])]:
        yield "item", item.id
        yield "container", item.container_id or (item.environment.container_id if item.environment else None)
    if answer.container:
        yield "container", answer.container.id
    if answer.audio:
        yield "audio", answer.audio.id
    for inner in (answer.response, answer.message, answer.interaction, answer.delta, *(answer.choices or ())):
        if isinstance(inner, Answer):
            yield from _ids(inner, kind)


class IdFinder:
    """For one answer: a JSON object, or server-sent events."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.pending = bytearray()  # the object so far, or an unfinished line
        self.is_json: bool | None = None
        self.skipping = False  # the rest of the object, or of the line

    def feed(self, piece: bytes) -> list[str]:
        """Each ID as KIND/ID, by the time that the piece which completes its object or line is fed."""
        if self.is_json is None and (piece := piece.lstrip()):
            self.is_json = piece.startswith(b"{")
        if self.is_json:
            self._keep(piece)
            return self._read(self.pending) if piece.rstrip().endswith(b"}") else []
        *ends, rest = piece.split(b"\n")
        found = []
        for end in ends:
            self._keep(end)
            if self.pending.startswith(b"data:") and b'"id"' in self.pending:
                found += self._read(self.pending[5:])
            self.pending.clear()
            self.skipping = False
        self._keep(rest)
        return found

    def skip(self) -> None:
        self.pending.clear()
        self.skipping = True

    def _keep(self, piece: bytes) -> None:
        if self.skipping or len(self.pending) + len(piece) > MAX_ANSWER:
            self.skip()
        else:
            self.pending += piece

    def _read(self, text: bytearray) -> list[str]:
        try:
            found = list(_ids(DECODER.decode(text), self.kind))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return []
        return [
            f"{kind}/{inert(id)}" for kind, id in found if id and len(id) <= MAX_NAME and kind != "completion"
        ]
