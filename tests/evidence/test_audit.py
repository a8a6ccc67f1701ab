import io
import json
import os
import random
import stat
import subprocess
import sys
import threading
from hashlib import sha256
from pathlib import Path

import pytest

from fumehood.errors import SetupError
from fumehood.evidence import audit, keys, mirror, reader
from fumehood.evidence.audit import AuditLog
from fumehood.evidence.verify import verify
from fumehood.model import Denial, Usage, new_id


@pytest.fixture
def state(fumehood_home):
    return str(fumehood_home)


def start(state, keep="always", **options):
    log = AuditLog(state, new_id("sb"), keep=keep, **options)
    log.append("sandbox.start", workspace="/work/é")
    return log


def seal(log, failed=False):
    log.seal("hash", failed=failed, reason="closed")
    return Path(log.path).read_bytes() if log.kept(failed) else None


def check(state, data):
    return verify(io.BytesIO(data), keys.public_key(state))


@pytest.fixture
def sealed(state):
    log = start(state)
    log.append("exec.start", argv=["true"])
    log.append("exec.finish", usage=Usage(0.5, 7))
    return seal(log)


def test_lines_are_numbered_chained_and_sealed(state, sealed):
    lines = sealed.splitlines(keepends=True)
    events = list(map(json.loads, lines))
    assert [event["seq"] for event in events] == [1, 2, 3, 4]
    assert [event["prev"] for event in events] == ["0" * 64] + [sha256(x).hexdigest() for x in lines[:-1]]
    assert events[2]["usage"] == {"cpu_s": 0.5, "peak_memory_bytes": 7}
    assert (events[3]["type"], events[3]["count"], events[3]["policy_hash"]) == ("sandbox.end", 3, "hash")
    assert check(state, sealed).sandbox_id == events[0]["sandbox_id"]


def test_log_and_key_are_private(state, sealed):
    made = [path for path in Path(state).rglob("*") if not path.is_symlink()]  # that one is the fixture's
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}


def test_changing_adding_or_removing_any_one_byte_fails(state, sealed):
    assert check(state, sealed).valid
    for at, byte in enumerate(sealed):
        for new in (b"", bytes([byte ^ 1]), bytes([byte ^ 32]), bytes([32, byte])):
            assert not check(state, sealed[:at] + new + sealed[at + 1 :]).valid, (at, new)


def test_truncation_anywhere_fails(state, sealed):
    assert not any(check(state, sealed[:end]).valid for end in range(len(sealed)))


@pytest.mark.parametrize(
    ("order", "line", "reason"),
    [
        ([0, 2, 1, 3], 2, "reordered"),
        ([1, 2, 3], 1, "removed"),
        ([0, 1, 2], 3, "no seal"),
        ([0, 1, 2, 3, 3], 5, "after the seal"),
    ],
)
def test_failure_names_the_line_and_the_reason(state, sealed, order, line, reason):
    lines = sealed.splitlines(keepends=True)
    verdict = check(state, b"".join(lines[index] for index in order))
    assert (verdict.valid, verdict.line) == (False, line)
    assert reason in verdict.reason


def test_edit_with_the_chain_recomputed_fails(state, sealed):
    forged, head = b"", "0" * 64
    for line in sealed.replace(b'["true"]', b'["ls"]').splitlines(keepends=True):
        line = line.replace(json.loads(line)["prev"].encode(), head.encode())
        forged, head = forged + line, sha256(line).hexdigest()
    assert "signature does not match" in check(state, forged).reason


def test_another_key_fails(sealed, tmp_path):
    assert "another key" in check(str(tmp_path), sealed).reason


def test_garbage_gets_a_verdict(state, sealed):
    rng = random.Random(1)
    pieces = [*sealed.split(b","), b"\n", b"\xff", b"[" * 5000, b"1e999", b"9" * 5000, b'"\\ud800"', b"{}"]
    for _ in range(500):
        assert not check(state, b",".join(rng.choices(pieces, k=rng.randrange(12))) + b"\n").valid
    assert "longer than" in check(state, b"x" * (audit.MAX_LINE + 9)).reason


@pytest.mark.parametrize(("depth", "accepted"), [(10, True), (100, False), (100_000, False)])
def test_nesting_is_bounded(depth, accepted):
    line = b'{"type":"a","time":"b","x":' + b"[" * depth + b"]" * depth + b"}\n"
    assert bool(reader.parse(line)) is accepted


def test_reading_backwards_gives_the_same_lines():
    rng = random.Random(2)
    for _ in range(200):
        lines = [b"x" * rng.choice([0, 1, 8190, 8191, 8192, 30000]) + b"\n" for _ in range(rng.randrange(6))]
        lines += [b"torn"] * rng.randrange(2)
        assert list(reader.lines_backwards(io.BytesIO(b"".join(lines)))) == lines[::-1]


def test_any_text_stays_inside_its_line(state):
    log = start(state)
    odd = 'a\n{"type":"sandbox.end"}\udcff,"signature":"'
    log.append("exec.finish", labels={odd: odd}, denials=[Denial("file:read", odd, "c", None, "r", "r")])
    data = seal(log)
    assert check(state, data).events == 3
    assert json.loads(data.splitlines()[1])["denials"][0]["resource"] == odd.replace("\udcff", "\\udcff")


def test_event_too_large_to_verify_is_refused(state):
    log = start(state)
    with pytest.raises(SetupError, match="limit"):
        log.append("exec.start", argv=["x" * audit.MAX_LINE])
    assert check(state, seal(log)).events == 2
    with pytest.raises(SetupError, match="closed"):
        log.append("decision")


def test_failed_write_raises_and_leaves_no_torn_line(state):
    program = """
import os, resource, sys
from fumehood.errors import SetupError
from fumehood.evidence.audit import AuditLog
log = AuditLog(sys.argv[1], "sb_1", keep="always")
log.append("sandbox.start")
before = os.path.getsize(log.path)
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
try:
    log.append("decision", resource="x" * 3000)
except SetupError:
    print(os.path.getsize(log.path) == before, "cryptography" in sys.modules)
log.seal("hash", failed=True)
"""
    done = subprocess.run([sys.executable, "-B", "-c", program, state], capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr
    assert check(state, Path(state, "logs/sb_1.jsonl").read_bytes()).events == 2


@pytest.mark.parametrize(
    ("keep", "failed", "kept"),
    [("never", True, False), ("failures", False, False), ("failures", True, True), (60.0, False, True)],
)
def test_seal_applies_keep(state, keep, failed, kept):
    log = start(state, keep)
    seal(log, failed)
    assert log.kept(failed) == os.path.exists(log.path) == kept


def test_mirror_gets_each_line_as_it_happens_even_if_the_log_is_not_kept(state):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as stream:
        log = start(state, "never", mirror=write_end)
        first = stream.readline()
        assert first == Path(log.path).read_bytes()
        seal(log)
        assert check(state, first + stream.read()).valid


def test_slow_mirror_reader_gets_everything(state):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as stream:
        log = start(state, mirror=write_end)
        for _ in range(100):
            log.append("decision", resource="x" * 10_000)
        assert seal(log) == stream.read()


def test_stalled_mirror_reader_is_cut_off_and_the_log_goes_on(state, monkeypatch, eventually):
    monkeypatch.setattr(mirror, "LINGER_S", 0.05)
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as stream:
        log = start(state, mirror=write_end)
        for _ in range(60):
            log.append("decision", resource="x" * 100_000)
        data = seal(log)
        eventually(lambda: all(thread.name != "fumehood-events" for thread in threading.enumerate()))
        received = stream.read()
    assert data.startswith(received)
    assert (check(state, data).valid, check(state, received).valid) == (True, False)


def test_mirror_reader_that_leaves_does_no_harm(state):
    read_end, write_end = os.pipe()
    os.close(read_end)
    assert check(state, seal(start(state, mirror=write_end))).valid


def test_a_sealed_log_is_not_running_though_a_child_still_has_its_descriptor(state):
    log = start(state)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[log._fd]), open(log.path, "rb") as file:
        assert reader.is_running(file)
        seal(log)
        assert not reader.is_running(file)


def test_space_that_was_set_aside_is_given_back_with_the_seal(state):
    log = start(state)
    log.reserve(1 << 20)
    assert os.stat(log.path).st_blocks * 512 > 1 << 20
    assert check(state, seal(log)).valid
    assert os.stat(log.path).st_blocks * 512 < 1 << 16
