"""Server-sent events. An event's ID says how far the reader got, so the server keeps nothing for a reader."""

import asyncio
import codecs
import re
import time
from collections.abc import AsyncGenerator, Mapping
from typing import BinaryIO

import msgspec

from fumehood.apps.service.live import LiveCommand
from fumehood.apps.service.refusal import Refusal
from fumehood.errors import FumehoodError
from fumehood.evidence.reader import is_running, parse
from fumehood.evidence.verify import whole_lines
from fumehood.model import Result

CHUNK = 64 << 10
HEARTBEAT_S = 15  # proxies drop a silent connection
HEARTBEAT = b": waiting\n\n"
END = "end"
OUTPUT_ID = r"^(end|[0-9]{1,16}-[0-9]{1,16})$"  # the bytes of stdout and of stderr so far
AUDIT_ID = r"^[0-9]{1,16}$"  # an event's `seq`

Events = AsyncGenerator[bytes, None]


def event(name: str, id: object, data: object) -> bytes:
    """The data is JSON, which has no raw line break: a workload's text cannot start an event of its own."""
    return f"event: {name}\nid: {id}\ndata: ".encode() + msgspec.json.encode(data) + b"\n\n"


def checked(last: str | None, pattern: str, start: str) -> str:
    if last is not None and not re.fullmatch(pattern, last):
        raise Refusal(400, "Last-Event-ID is not an ID of this stream", "send the last `id` that you got")
    return last or start


def output_of(source: LiveCommand | Result) -> Mapping[str, bytes | bytearray]:
    if isinstance(source, LiveCommand):
        return source.output
    return {"stdout": source.stdout_bytes, "stderr": source.stderr_bytes}


def offsets(source: LiveCommand | Result, last: str) -> dict[str, int]:
    output = output_of(source)
    sent = dict(zip(output, map(int, last.split("-")), strict=True))
    if any(sent[name] > len(output[name]) for name in output):
        raise Refusal(422, "Last-Event-ID is past this command's output", "send the last `id` that you got")
    return sent


async def command_events(source: LiveCommand | Result, sent: dict[str, int]) -> Events:
    while True:
        outcome, changed = (
            (source.outcome, source.changed) if isinstance(source, LiveCommand) else (source, None)
        )
        before = dict(sent)
        for name, data in output_of(source).items():
            piece = data[sent[name] : sent[name] + CHUNK]
            final = outcome is not None and sent[name] + len(piece) == len(data)
            text, used = codecs.utf_8_decode(piece, "replace", final)  # half a character waits for its rest
            if used:
                sent[name] += used
                yield event(name, "{stdout}-{stderr}".format(**sent), {"text": text})
        if sent != before:
            await asyncio.sleep(0)
        elif isinstance(outcome, FumehoodError):
            yield event("lost", END, {"error": outcome.message, "remedy": outcome.remedy})
            return
        elif outcome is not None:
            bare = msgspec.structs.replace(outcome, stdout_bytes=b"", stderr_bytes=b"").to_dict()
            yield event("result", END, {k: v for k, v in bare.items() if k not in sent})
            return
        elif changed:
            try:
                await asyncio.wait_for(changed.wait(), HEARTBEAT_S)
            except TimeoutError:
                yield HEARTBEAT


async def audit_events(log: BinaryIO, after: int) -> Events:
    last_sent = time.monotonic()
    while True:
        running = is_running(log)
        for line in whole_lines(log):
            if (found := parse(line)) and found["seq"] > after:
                last_sent = time.monotonic()
                yield event("audit", found["seq"], found)
            await asyncio.sleep(0)
        if not running:
            return
        if time.monotonic() - last_sent > HEARTBEAT_S:
            last_sent = time.monotonic()
            yield HEARTBEAT
        await asyncio.sleep(0.1)
