"""Checkpoints are incremental, private, bounded, and pruned with their logs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from projects import picture, shell

import fumehood
from fumehood import FumehoodError, Policy, SetupError
from fumehood.workspace.checkpoint import capture
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.files import versions

MIB = 1 << 20


@pytest.fixture
def blobs(fumehood_home):
    """The files that hold content."""
    return lambda: [path for path in (fumehood_home / "checkpoints/blobs").rglob("*") if path.is_file()]


@pytest.fixture
def take(workspace, fumehood_home, monkeypatch):
    """Takes a checkpoint of the workspace in this process, and returns how many files it read."""
    read, add_file, path = [], Blobs.add_file, os.fsencode(workspace)
    monkeypatch.setattr(Blobs, "add_file", lambda *arguments: read.append(1) or add_file(*arguments))

    def take_one():
        read.clear()
        capture.begin(str(fumehood_home), "sb_test", Scope(path, (path,)), "always", 1 << 30)
        return len(read)

    return take_one


def test_a_repeat_checkpoint_reads_only_what_has_changed(workspace, take, blobs, eventually):
    shell(workspace, "mkdir a b; for n in 1 2 3; do echo $n > a/$n; echo b$n > b/$n; done")
    assert take() == 6
    eventually(lambda: take() == 0)
    stored = blobs()
    assert take() == 0 and blobs() == stored
    (workspace / "a/1").write_text("x\n")
    assert take() == 1


def test_a_file_written_in_the_same_tick_as_a_scan_is_read_again(workspace, take, monkeypatch):
    (workspace / "a").write_text("a")
    monkeypatch.setattr(versions, "TICK_NS", 3600 * 10**9)
    assert (take(), take()) == (1, 1)
    whole_second = 5 * 10**9
    assert versions.is_racy(whole_second, 6 * 10**9) and not versions.is_racy(whole_second, 8 * 10**9)


def test_content_that_a_power_cut_lost_is_stored_again(workspace, take, blobs, fumehood_home, eventually):
    (workspace / "a").write_text("precious")
    eventually(lambda: take() == 0)
    (blob,) = (path for path in blobs() if path.read_bytes() == b"precious")
    blob.write_bytes(b"")
    (file,) = (fumehood_home / "checkpoints/cache").iterdir()
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        file.write_bytes(file.read_bytes().replace(boot.read(36), b"0" * 36))
    assert take() == 1 and blob.read_bytes() == b"precious"


def test_damaged_content_is_never_put_in_the_workspace(workspace, run, store, blobs):
    shell(workspace, "echo precious > a; echo b > b")
    ran = run(workspace, "rm a b")
    next(path for path in blobs() if path.read_bytes() == b"precious\n").write_text("damaged!\n")
    with pytest.raises(FumehoodError, match="copy of a is damaged"):
        store.undo(ran)
    assert picture(workspace) == {}
    store.undo(ran, ["b"])
    assert list(picture(workspace)) == ["b"]


def test_a_workload_cannot_reach_checkpoints_even_in_its_workspace(workspace, run, monkeypatch, blobs):
    monkeypatch.setenv("FUMEHOOD_HOME", str(workspace / "state"))
    (workspace / "a").write_text("precious")
    ran = run(workspace, "! ls state/checkpoints; rm -rf state a 2>/dev/null || true")
    assert [row["path"] for row in fumehood.Store().undo(ran)["changes"]] == ["a"]
    assert (workspace / "a").read_text() == "precious"


def test_a_checkpoint_goes_with_its_log_and_shared_content_stays(workspace, run, store, blobs, fumehood_home):
    shell(workspace, "echo first > a; echo shared > b")
    old, new = run(workspace, "echo second > a"), run(workspace, "rm b")
    os.utime(store.audit_log(old), (0, 0))
    assert store.prune() == [old]
    contents = [path.read_bytes() for path in blobs()]
    assert b"shared\n" in contents and b"first\n" not in contents
    store.undo(new)
    assert (workspace / "b").read_text() == "shared\n"
    store.prune(older_than=0)
    assert blobs() == [] and os.listdir(fumehood_home / "checkpoints/runs") == []


def test_a_later_run_prunes_in_the_background(workspace, fh, store, blobs, fumehood_home, eventually):
    shell(workspace, "echo first > a")
    fh("--", "rm", "a")
    os.utime(store.audit_log("last"), (0, 0))
    eventually(lambda: (fumehood_home / "pruned").read_text())
    os.utime(fumehood_home / "pruned", (0, 0))
    fh("--no-checkpoint", "--", "true")
    eventually(lambda: not blobs())


def test_a_run_whose_log_is_not_kept_can_be_undone_for_a_day(workspace, store, fumehood_home):
    policy = Policy.from_dict({"filesystem": {"checkpoint": True}, "audit": {"keep": "never"}})
    ran = fumehood.run("echo x > new", policy, workspace).sandbox_id
    store.prune()
    assert store.list() == [] and store.undo(ran[:10])["status"] == "undone"
    for record in (runs := fumehood_home / "checkpoints/runs").iterdir():
        os.utime(record, (0, time.time() - 86401))
    store.prune()
    assert os.listdir(runs) == []


def test_the_oldest_checkpoints_make_room_for_new_ones(workspace, run, store, blobs, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_SPACE", "5MiB")
    ran = []
    for _ in range(8):
        ran.append(run(workspace, "head -c 1M /dev/urandom > data"))
        assert sum(path.stat().st_size for path in blobs()) <= 5 * MIB
    assert store.undo(ran[-1])["status"] == store.undo(ran[-2])["status"] == "undone"
    with pytest.raises(FumehoodError, match="has no checkpoint"):
        store.undo(ran[0])


def test_a_workload_cannot_fill_the_store_and_what_was_not_saved_is_not_destroyed(
    workspace, run, store, blobs, monkeypatch
):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_SPACE", "2MiB")
    shell(workspace, "echo a > a; echo b > b")
    ran = run(workspace, "rm b; head -c 3M /dev/urandom | tee a > junk")
    assert sum(path.stat().st_size for path in blobs()) < MIB
    with pytest.raises(fumehood.ConflictError, match="a could not be saved"):
        store.undo(ran)
    (workspace / "a").unlink()
    assert [row["path"] for row in store.undo(ran)["kept"]] == ["junk"]
    assert shell(workspace, "cat a b; ls junk") == "a\nb\njunk\n"


@pytest.mark.parametrize(
    ("space", "words"), [("1MiB", "the limit is 1.0 MiB"), ("lots", "FUMEHOOD_CHECKPOINT")]
)
def test_a_run_is_refused_if_its_checkpoint_cannot_be_taken(workspace, run, monkeypatch, space, words):
    monkeypatch.setenv("FUMEHOOD_CHECKPOINT_SPACE", space)
    shell(workspace, "head -c 2M /dev/urandom > data")
    with pytest.raises(SetupError, match=words) as refusal:
        run(workspace, "rm data")
    assert (workspace / "data").exists() and refusal.value.remedy
    run(workspace, "rm data", checkpoint=False)


def test_checkpoints_of_a_newer_format_are_refused_and_left_alone(workspace, run, store, fumehood_home):
    ran = run(workspace, "touch new")
    (fumehood_home / "checkpoints/version").write_text("2\n")
    stored = picture(fumehood_home / "checkpoints")
    for act in (lambda: store.undo(ran), lambda: store.diff("last"), lambda: run(workspace, "true")):
        with pytest.raises(FumehoodError, match="newer Fumehood"):
            act()
    assert picture(fumehood_home / "checkpoints") == stored


def test_runs_and_prunes_at_once_lose_nothing(tmp_path, run, store):
    def work(number):
        (folder := tmp_path / str(number)).mkdir()
        for turn in range(4):
            shell(folder, f"echo shared > a; echo {turn} > b")
            ran = run(folder, "rm a b")
            undone = store.undo(ran)["undo_id"]
            assert shell(folder, "cat a b") == f"shared\n{turn}\n"
            for finished in (ran, undone):
                os.utime(store.audit_log(finished), (0, 0))
            store.prune()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_python_takes_none_unless_the_policy_asks(workspace, store, fumehood_home):
    ran = fumehood.run("touch new", workspace=workspace).sandbox_id
    with pytest.raises(FumehoodError, match="has no checkpoint"):
        store.undo(ran)
    assert not (fumehood_home / "checkpoints").exists()
