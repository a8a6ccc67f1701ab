"""Real git, given the patch, arrives at the staged tree."""

import io
import os
import random
import shutil
import subprocess
import tracemalloc

import pytest

from fumehood import Policy
from fumehood.api import staged
from fumehood.model import new_id
from fumehood.workspace.git import patch
from fumehood.workspace.staging.creation import begin

NAMES = ["a", "b", "c d", "end ", 'q"\\', "tab\t", "line\nfeed", "é", "\udcff", "-x", "b/a", "a/b", "a/c/d"]
LINES = [b"x\n", b"\n", b"crlf\r\n", b"\r", b"-- a\n", b"\\ No\n", b"\xff\n", b"@@ -1 +1 @@\n", b"tail"]


def text(rng):
    return [rng.choice([*LINES, b"%d\n" % rng.randrange(99)] + [b"%d\n" % n] * 9) for n in range(40)]


def fill(top, rng, seed):
    for entry in list(top.iterdir()):
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    for name in rng.sample(NAMES, 9):
        path, kind = top / name, rng.randrange(8)
        if os.path.lexists(path) or any(p.is_symlink() or p.is_file() for p in path.parents[:2]):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == 0:
            path.symlink_to(rng.choice(["nowhere", "new\nline"]))
            continue
        lines = text(random.Random(seed))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(42)
            lines[at : at + rng.randrange(3)] = rng.sample(LINES, rng.randrange(3))
        path.write_bytes({1: b"", 2: b"\0" + rng.randbytes(rng.randrange(300))}.get(kind, b"".join(lines)))
        path.chmod(rng.choice([0o644, 0o644, 0o755]))


def contents(top):
    return {
        path.relative_to(top): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in top.rglob("*")
        if path.is_symlink() or path.is_file()
    }


@pytest.mark.once
@pytest.mark.parametrize("seed", range(60))
def test_git_apply_reproduces_the_staged_tree(seed, workspace, fumehood_home, need):
    rng, id = random.Random(seed), new_id("sb")
    fill(workspace, rng, seed)
    begin(str(fumehood_home), id, str(workspace), Policy(), overlay=False, hidden={})
    fill(files := fumehood_home / "staged" / id / "files", rng, seed)
    before, made = contents(workspace), staged.diff(str(fumehood_home), id)["patch"]
    env = {"GIT_CEILING_DIRECTORIES": str(workspace.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run([need("git"), "apply"], input=made, cwd=workspace, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert contents(workspace) == contents(files) != before


def side(content):
    return patch.Side(0o100644, len(content), io.BytesIO(content))


def test_distant_edits_make_separate_small_hunks():
    lines = [b"%d\n" % n for n in range(20_000)]
    edited = [b"new\n" if n in (100, 15_000) else line for n, line in enumerate(lines)]
    made = b"".join(patch.file_patch("f", side(b"".join(lines)), side(b"".join(edited))))
    assert made.count(b"@@ -") == 2
    assert len(made) < 500


@pytest.mark.once
def test_a_large_file_is_streamed_in_flat_memory():
    large = side(b"line\n" * 4_000_000)
    tracemalloc.start()
    try:
        assert any(b"literal 20000000" in piece for piece in list(patch.file_patch("f", None, large)))
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", [".git", "a/.GIT/config", "git~1/x", ".git. /x", "a\\.git"])
def test_paths_that_git_refuses_are_left_out(path):
    assert not patch.git_accepts(path, is_link=False)
    assert patch.git_accepts(".github/x", is_link=False)
