"""The layer store keeps what is used, frees the rest, and never shows half a layer."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fumehood.environment import layers, merging, syncing
from fumehood.environment.removal import remove_entry
from fumehood.errors import SetupError

TESTS = Path(__file__).parents[1]


@pytest.fixture
def flushes(monkeypatch):
    """Counted and not made: a flush would wait for all that the other tests have written."""
    made = []
    monkeypatch.setattr(syncing, "flush_disk", made.append)
    monkeypatch.setattr(syncing, "call_soon", lambda *_: None)
    return made


@pytest.fixture
def store(tmp_path, flushes):
    (folder := tmp_path / "store").mkdir()
    yield str(folder)
    remove_entry(None, bytes(folder))


def make(state, files=None, sync=False, owner=None):
    with layers.new(state) as draft:
        for name, content in (files or {"file": "content"}).items():
            Path(draft.path, name).parent.mkdir(parents=True, exist_ok=True)
            Path(draft.path, name).write_text(content)
        draft.commit(sync=sync)
        if owner:
            layers.keep(state, owner, [draft.id])
    return draft.id


def leftovers(state):
    names = {str(path.relative_to(layers.store(state))) for path in Path(layers.store(state)).rglob("*")}
    return names - {"lock", "drafts", "kept", "unsynced"}


def test_a_layer_stays_while_it_is_drafted_leased_or_kept_by_anyone(store):
    with layers.new(store) as draft:
        assert layers.collect(store) == 0 and layers.listed(store) == []
        layer = draft.commit()
        assert layers.collect(store) == 0
        fd = layers.lease(store, [layer])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[fd]):
        os.close(fd)
        assert layers.collect(store) == 0
        for owner in ("image/a", "../" * 200):
            layers.keep(store, owner, [layer])
    assert layers.owners(store) == {"image/a": [layer], "../" * 200: [layer]}
    layers.release(store, "image/a")
    assert layers.collect(store) == 0 and layers.listed(store) == [layer]
    layers.release(store, "../" * 200)
    assert layers.collect(store) == 1 and leftovers(store) == set()
    for use in (layers.lease, layers.shorten, lambda state, ids: layers.keep(state, "a", ids)):
        with pytest.raises(layers.MissingLayer):
            use(store, [layer])
        with pytest.raises(SetupError, match="not a layer's ID"):
            use(store, ["../../../../../"])


def test_makers_and_launches_lose_nothing_to_collectors(store):
    done = threading.Event()

    def collect():
        while not done.is_set():
            layers.collect(store)

    def use(owner):
        for _ in range(15):
            os.makedirs(f"{store}/{owner}/inner")
            with layers.hold(store):
                layers.keep(store, owner, [layer := layers.adopt(store, f"{store}/{owner}", sync=False)])
            fd = layers.lease(store, [layer])
            layers.release(store, owner)
            assert layers.exists(store, make(store, owner=f"{owner}/other"))
            assert layers.exists(store, layer) and os.listdir(layers.path(store, layer)) == ["inner"]
            os.close(fd)

    with ThreadPoolExecutor(5) as pool:
        collectors = [pool.submit(collect) for _ in range(2)]
        try:
            list(pool.map(use, "abc"))
        finally:
            done.set()
    assert [collector.exception() for collector in collectors] == [None, None]
    layers.collect(store)
    assert len(layers.listed(store)) == 3


def test_a_killed_maker_leaves_nothing_after_the_next_one(store):
    script = """if True:
        import os, sys
        from fumehood.environment import layers
        with layers.new(sys.argv[1]) as draft:
            os.mkdir(draft.path + "/closed", 0)
            os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script, store]).returncode == -signal.SIGKILL
    assert os.listdir(f"{layers.store(store)}/drafts") and layers.listed(store) == []
    with layers.new(store):
        pass
    assert leftovers(store) == set()


def test_after_a_power_loss_a_layer_is_whole_or_missing(store, flushes, monkeypatch):
    synced = make(store, dict.fromkeys("abcdef", ""), sync=True, owner="synced")
    assert len(flushes) == 1
    flushed = make(store, owner="flushed")
    assert len(flushes) == 1
    layers.flush(store)
    torn = make(store, owner="torn")
    assert layers.exists(store, torn)
    Path(layers.store(store), "kept/empty").touch()
    monkeypatch.setattr(layers, "_boot_id", lambda: "another")
    layers.flush(store)
    with pytest.raises(layers.MissingLayer, match="the machine stopped"):
        layers.lease(store, [torn])
    assert layers.collect(store) == 1 and layers.listed(store) == sorted([synced, flushed])
    assert os.listdir(f"{layers.store(store)}/unsynced") == []


def test_a_copy_replaces_a_torn_layer_but_not_a_whole_one(store, monkeypatch):
    layer = make(store)
    monkeypatch.setattr(layers, "_boot_id", lambda: "another")
    for name in ("first", "second"):
        with layers.new(store) as draft, layers.hold(store):
            Path(draft.path, name).touch()
            draft.commit_as(layer)
        assert layers.listed(store) == [layer] and os.listdir(layers.path(store, layer)) == ["first"]


def test_a_program_that_exits_has_flushed_its_layers(store):
    script = """if True:
        import sys
        from fumehood.environment import layers, syncing
        syncing.flush_disk = lambda folder: None
        with layers.new(sys.argv[1]) as draft:
            print(draft.commit(sync=False), end="")"""
    layer = subprocess.check_output([sys.executable, "-c", script, store], text=True)
    assert os.path.exists(f"{layers.store(store)}/{layer}/durable")


def test_a_folder_that_cannot_be_adopted_stays_where_it_was(store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.makedirs(f"{store}/upper/work")
    os.chmod(f"{store}/upper", 0o555)
    monkeypatch.setattr(syncing, "flush_disk", full)
    with pytest.raises(SetupError, match="No space left") as refusal:
        layers.adopt(store, f"{store}/upper")
    assert "fumehood prune" in refusal.value.remedy and leftovers(store) == set()
    assert os.listdir(f"{store}/upper") == ["work"] and os.stat(f"{store}/upper").st_mode & 0o777 == 0o555


def test_any_modes_and_depth_are_closed_to_others_merged_measured_and_removed(store):
    os.makedirs(upper := f"{store}/upper")
    fd = os.open(upper, os.O_RDONLY)
    for _ in range(1100):  # past Python's stack, and the longest path
        os.mkdir("deep", dir_fd=fd)
        fd, above = os.open("deep", os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    os.close(fd)
    Path(upper, "deep/data").write_bytes(b"x" * 100_000)
    inode = os.stat(f"{upper}/deep/data").st_ino
    for name in ("deep/data", "deep", ""):
        os.chmod(f"{upper}/{name}", 0)
    closed = layers.adopt(store, upper, sync=False)
    merged = layers.merged(store, [closed, make(store)])
    assert os.stat(f"{store}/layers").st_mode & 0o077 == 0
    assert layers.size(store, merged) > layers.size(store, [closed, closed]) > 100_000
    assert os.stat(layers.path(store, closed)).st_mode & 0o777 == 0
    deep = f"{layers.path(store, merged)}/deep"
    assert os.stat(deep).st_mode & 0o777 == 0
    os.chmod(deep, 0o700)
    assert os.stat(f"{deep}/data").st_ino == inode
    assert layers.collect(store) == 3 and leftovers(store) == set()


def test_a_shortened_stack_shows_what_the_kernel_showed(store):
    seeds = map(str, range(20, 26))  # the last leaves a whiteout in a folder that no other layer has
    subprocess.run([sys.executable, TESTS / "environment/overlay_chain.py", store, *seeds], check=True)


def test_a_chain_of_a_thousand_stays_short_and_copies_nothing(store):
    stack = [image := make(store)]
    for number in range(1000):
        before = [*stack, make(store, {f"file{number}": "x"})]
        stack = layers.shorten(store, before)
        assert len(stack) <= merging.MAX_STACK and stack[0] == image
        if stack != before and number > 950:
            assert layers.shorten(store, before) == stack  # forks share the merge
    files = [file for layer in stack[1:] for file in Path(layers.path(store, layer)).iterdir()]
    assert len(files) == 1000
    assert sum(file.stat().st_nlink for file in files) < 1000 * 10


def test_a_file_at_the_link_limit_is_copied_once_with_its_holes(store, monkeypatch):
    def refuse(*names, link=os.link, **options):
        if options.get("src_dir_fd"):  # from a layer, and not from a copy
            raise OSError(errno.EMLINK, os.strerror(errno.EMLINK))
        link(*names, **options)

    os.mkdir(upper := f"{store}/upper")
    with open(f"{upper}/sparse", "wb") as file:
        os.pwrite(file.fileno(), b"middle", 1 << 20)
        file.truncate(4 << 20)
    os.chmod(f"{upper}/sparse", 0o510)
    os.link(f"{upper}/sparse", f"{upper}/twin")
    os.symlink("sparse", f"{upper}/link")
    os.mknod(f"{upper}/whiteout", 0o020000)
    ids = [make(store), layers.adopt(store, upper, sync=False)]
    monkeypatch.setattr(os, "link", refuse)
    old, new = (Path(layers.path(store, layer)) for layer in (ids[1], layers.merged(store, ids)))
    for name in ("sparse", "link", "whiteout"):
        was, now = (old / name).lstat(), (new / name).lstat()
        assert (was.st_mode, was.st_mtime_ns, was.st_blocks) == (now.st_mode, now.st_mtime_ns, now.st_blocks)
    assert (new / "link").read_bytes() == (old / "sparse").read_bytes()
    assert (new / "twin").samefile(new / "sparse") and (new / "twin").stat().st_nlink == 2


def test_the_frozen_store_of_version_1_is_read(store):
    subprocess.run(["tar", "-xf", TESTS / "compatibility/samples/layers-1.tar.gz", "-C", store], check=True)
    [layer] = layers.owners(store)["image/sample"]
    assert layers.collect(store) == 0
    assert Path(layers.path(store, layer), "file").read_text() == "content"
