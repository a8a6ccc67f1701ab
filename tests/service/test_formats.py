"""Stored results, event streams and request bodies, without a server."""

import asyncio
import json
import os
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import FumehoodError, Policy, Result, Store, run
from fumehood.apps.service import shapes, streams
from fumehood.apps.service.operation import decode
from fumehood.apps.service.refusal import Refusal
from fumehood.apps.service.results import Results
from fumehood.model import new_id


def result(stdout=b"", stderr=b""):
    fields = {"stdout_bytes": stdout, "stderr_bytes": stderr}
    return Result(id=new_id("ex"), sandbox_id=new_id("sb"), status="exited", exit_code=0, **fields)


def file_of(state, one):
    return next((state / "results").glob(f"{one.sandbox_id}.{one.id}.*"), None)


def test_prune_removes_results_with_their_logs(fumehood_home):
    results = Results(str(fumehood_home), 1e12)
    keeps = ("always", "30d", "never", "never")
    kept, expired, fresh, stale = saved = [run(":", Policy.from_dict({"audit": {"keep": k}})) for k in keeps]
    for one in saved:
        results.save(one)
    for path in (expired.audit_log, file_of(fumehood_home, kept), file_of(fumehood_home, stale)):
        os.utime(path, (0, 0))
    Store().prune()
    assert [one for one in saved if file_of(fumehood_home, one)] == [kept, fresh]
    Store().prune(older_than=0)
    assert os.listdir(fumehood_home / "results") == []


@pytest.mark.parametrize(("bound", "value"), [("MAX_COUNT", 5), ("MAX_BYTES", 7000)])
def test_the_oldest_results_make_room(tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(f"fumehood.apps.service.results.{bound}", value)
    results, saved = Results(str(tmp_path), 1e12), [result(b"\xff" * 1000) for _ in range(20)]
    for number, one in enumerate(saved):
        results.save(one)
        os.utime(file_of(tmp_path, one), (number, number))
        assert len(os.listdir(tmp_path / "results")) <= 5
    assert results.load(saved[-1].id) == saved[-1]
    with pytest.raises(Refusal, match="no such command"):
        results.load(saved[0].id)


def test_a_server_never_prunes_anothers_results(tmp_path):
    ours, one = Results(str(tmp_path), 60, "ours"), result()
    ours.save(one)
    Results(str(tmp_path), 0, "theirs").prune()
    assert ours.load(one.id) == one


def test_old_results_expire(tmp_path):
    results, old, new = Results(str(tmp_path), 60), result(), result()
    results.save(old)
    results.save(new)
    os.utime(file_of(tmp_path, old), (0, 0))
    with pytest.raises(Refusal, match="no such command"):
        results.load(old.id)
    results.prune()
    assert os.listdir(tmp_path / "results") == [file_of(tmp_path, new).name]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "damaged"), (msgspec.msgpack.encode({"schema": 2, "result": 0}), "newer Fumehood")],
)
def test_a_damaged_or_newer_result_is_named_as_such(tmp_path, data, words):
    results, one = Results(str(tmp_path), 60), result()
    results.save(one)
    file_of(tmp_path, one).write_bytes(data)
    with pytest.raises(FumehoodError, match=words):
        results.load(one.id)


OUTPUT = st.lists(
    st.binary(max_size=3) | st.sampled_from(["é€😀".encode(), b"\n\nevent: result\r"]), max_size=6
)


@given(OUTPUT.map(b"".join), OUTPUT.map(b"".join))
def test_a_stream_resumed_after_every_event_gives_exactly_the_output(stdout, stderr):
    async def read(source):
        texts, last = {"stdout": "", "stderr": ""}, "0-0"
        while last != "end":
            events = streams.command_events(source, streams.offsets(source, last))
            lines = (await anext(events)).splitlines()[:-1]
            await events.aclose()
            name, last, data = (line.decode().partition(": ")[2] for line in lines)
            if name != "result":
                texts[name] += json.loads(data)["text"]
        return texts

    source = result(stdout, stderr)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK", 5)
        assert asyncio.run(read(source)) == {"stdout": source.stdout, "stderr": source.stderr}


@given(st.integers(0, 70), st.integers(0, 3), st.binary(max_size=4))
def test_a_garbled_body_is_understood_or_refused(at, cut, noise):
    body = b'{"command": ["a"], "env": {"A": "b"}, "sandbox": {"limits": {"cpus": 1}}}'
    with suppress(Refusal):
        assert isinstance(decode(body[:at] + noise + body[at + cut :], shapes.Run), shapes.Run)
