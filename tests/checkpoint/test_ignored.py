"""Ignored folders, and named pipes where git looks for its rules."""

import subprocess

import pytest
from projects import picture, shell

import fumehood
from fumehood.workspace.checkpoint import coverage
from fumehood.workspace.checkpoint.scan import Scan


@pytest.fixture
def data(project):
    shell(project, "echo data/ >> .git/info/exclude; mkdir -p data/in; echo 12345678 > data/in/db.sqlite")
    return project / "data"


def test_a_small_ignored_folder_comes_back_after_git_clean(project, data, run, store):
    before = picture(data)
    ran = run(project, "git clean -fdxq")
    assert not data.exists()
    store.undo(ran)
    assert picture(data) == before


@pytest.mark.parametrize(
    ("script", "left_out"),
    [
        ("seq 998 | xargs touch", []),
        ("seq 999 | xargs touch", ["data/"]),
        ("truncate -s 6M a in/b", ["data/"]),
        ("touch pyvenv.cfg", ["data/"]),
        ("mkdir in/__pycache__; truncate -s 11M in/__pycache__/a", ["data/in/__pycache__/"]),
    ],
)
def test_large_folders_dependencies_and_caches_are_left_out(project, data, run, store, script, left_out):
    run(project, "true")
    shell(data, script)
    found = store.diff(run(project, "true"))
    assert [row["path"] for row in found["left_out"]] == [*left_out, "node_modules/"]


def test_a_small_folder_that_the_run_makes_large_is_still_undone(project, data, run, store):
    ran = run(project, "echo x > data/in/db.sqlite; mkdir data/big; truncate -s 11M data/big/a")
    assert "data/big/" in store.undo(ran)["summary"]
    assert (data / "in/db.sqlite").read_text() == "12345678\n"


def test_a_repeat_checkpoint_walks_once_and_stops_at_the_bound(project, data, run, monkeypatch):
    shell(project, "echo big/ >> .git/info/exclude; mkdir big; cd big; seq 3000 | xargs touch")
    run(project, "true")
    walks, seen, walk_scope, walk_folder = [], [], Scan.walk, coverage.walk

    def counting(*arguments, **options):
        for found in walk_folder(*arguments, **options):
            seen.append(found.path)
            yield found

    monkeypatch.setattr(Scan, "walk", lambda scan: walks.append(walk_scope(scan)))
    monkeypatch.setattr(coverage, "walk", counting)
    run(project, "true")
    assert len(walks) == 1
    assert sum(path.startswith("big/") for path in seen) == coverage.SMALL_ENTRIES + 1


@pytest.mark.parametrize("name", [None, ".git/HEAD", ".git/config", ".gitignore"])
def test_git_is_not_started_where_a_named_pipe_would_stall_it(workspace, run, store, monkeypatch, name):
    shell(workspace, "git init -q in; mkdir in/sub; echo a > in/sub/a")
    if name:
        shell(workspace / "in", f"rm -f {name}; mkfifo {name}")
    started, start = [], subprocess.Popen.__init__

    def recording(process, command, **options):
        started.append(command)
        start(process, command, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", recording)
    store.undo(run(workspace, "rm in/sub/a"))
    assert (workspace / "in/sub/a").exists()
    asked = [command for command in started if "--ignored" in command and f"{workspace}/in/.git" in command]
    assert bool(asked) == (name is None)


@pytest.mark.parametrize("name", [".gitignore", ".git/HEAD"])
def test_git_still_answers_past_named_pipes_in_subfolders(project, run, store, name):
    shell(project, f"for d in one two; do git init -q $d; rm -f $d/{name}; mkfifo $d/{name}; done")
    shell(project, "mkfifo pkg/a/.gitignore")
    assert [row["path"] for row in store.diff(run(project, "true"))["left_out"]] == ["node_modules/"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo oops > data/a", "modified"),
        ("rm data/in/db.sqlite", "modified"),
        ("echo oops > data/in/db.sqlite", None),
        ("cat data/a", None),
    ],
)
def test_a_left_out_folder_is_reported_as_changed_or_as_not_checked(
    project, data, run, store, script, status
):
    shell(data, "truncate -s 11M x; echo n > a")
    ran = run(project, script)
    for found in (store.diff(ran), store.undo(ran)):
        assert found["left_out"][0] == {"path": "data/", "reason": "ignored", "status": status}
        words = (
            "cannot be brought back: data/"
            if status
            else "not checked, and cannot be restored (ignored): data/"
        )
        assert words in found["summary"]


def test_large_ignored_data_is_named_once_before_a_run(project, data):
    shell(data, "truncate -s 11M x ../big.bin")
    policy = fumehood.Policy.from_dict({"filesystem": {"checkpoint": True}})
    for expected in (["Undo cannot restore big.bin, data"], []):
        warnings = fumehood.run("true", policy, project).warnings
        assert [note.partition(":")[0] for note in warnings if "Undo" in note] == expected
