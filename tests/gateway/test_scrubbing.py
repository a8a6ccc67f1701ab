"""When the bytes that scrubbing holds back go out, with the test as both server and front."""

import asyncio
from types import SimpleNamespace

import pytest
import uvloop

from fumehood.broker import forward
from fumehood.broker.exchange import Exchange, Outgoing, UpstreamError
from fumehood.ipc.gateway.messages import Response

SECRET, OTHER = b"fake-token-one", b"fake-other-token"
GUESSES = pytest.mark.parametrize("guess", [SECRET[:6], b"wrong1"])


class Download(Exchange):
    def __init__(self, *secrets):
        super().__init__(Outgoing("GET", b"api.test", b"/", [], 0, b""))
        self.pieces = asyncio.Queue()
        shared = [
            SimpleNamespace(needles=(secret,) if secret else (), hidden_fields=()) for secret in secrets
        ]
        stream = SimpleNamespace(write=self.record, send=lambda _: None)
        forwarding = forward.Forwarding(stream, lambda _: None, shared[0], shared)
        self.task = asyncio.create_task(forwarding.download(self, Response(200, b"OK", [], None, None)))

    def consumed(self, size):
        pass

    async def record(self, data):
        if data:
            self.pieces.put_nowait(data)

    async def reply_to(self, data):
        self.deliver(data)
        return await asyncio.wait_for(self.pieces.get(), 10)


@GUESSES
def test_a_stream_without_a_newline_does_not_stall(guess):
    async def run():
        return await Download(SECRET).reply_to(b'{"a": "%b"}' % guess)

    assert uvloop.run(run()) == b'{"a": "%b"}' % guess


@GUESSES
def test_a_pause_releases_nothing_that_could_be_part_of_a_secret(guess):
    async def run():
        download = Download(SECRET)
        assert await download.reply_to(b"Bearer " + guess) == b"Bearer "
        await asyncio.sleep(0.3)
        return await download.reply_to(SECRET[6:] + b"\n")

    assert uvloop.run(run()) == (guess + SECRET[6:]).replace(SECRET, b"*" * len(SECRET)) + b"\n"


@GUESSES
@pytest.mark.parametrize("abort", [False, True])
def test_an_end_delivers_what_is_held_and_an_abort_drops_it(guess, abort):
    async def run():
        download = Download(SECRET)
        assert await download.reply_to(b"data: 1\n\n" + guess) == b"data: 1\n\n"
        if abort:
            download.fail(UpstreamError("cut"))
            with pytest.raises(UpstreamError):
                await download.task
        else:
            download.end()
            await download.task
        return [download.pieces.get_nowait() for _ in range(download.pieces.qsize())]

    assert uvloop.run(run()) == ([] if abort else [guess])


@pytest.mark.parametrize("own", [SECRET, None])
def test_the_secret_of_another_service_on_the_server_is_filled(own):
    async def run(*secrets):
        return await Download(*secrets).reply_to(OTHER + b"\n")

    assert uvloop.run(run(own)) == OTHER + b"\n"
    assert uvloop.run(run(own, OTHER)) == b"*" * len(OTHER) + b"\n"
