"""`diff` lists what git ignores in one line."""

import re

import pytest
from stages import rule, sh

from fumehood import DeniedError
from fumehood.api import staged

PROJECT = """mkdir -p src build; echo old >src/m.py; echo old >build/kept; echo '*.log' >src/.gitignore
printf '__pycache__/\\nbuild/\\n.hooks/\\n' >.gitignore; git add .; git add -f build/kept; git commit -qm P"""
CACHES = "mkdir src/__pycache__; for n in 1 2 3; do printf '\\0'$n >src/__pycache__/$n.pyc; done"


def patched(state, id, **options):
    return re.findall(r"^diff --git a/(\S+)", staged.diff(state, id, **options)["patch"].decode(), re.M)


def test_ignored_files_are_one_line_and_are_still_hashed_and_applied(stage, state, repo, cli):
    id = stage(
        PROJECT, f"sed -i s/old/new/ src/m.py; {CACHES}; echo >src/a.log; echo >'src/:(x).log'", top=repo
    )
    found = staged.diff(state, id)
    assert patched(state, id) == ["src/m.py"]
    assert found["summary"].splitlines()[:2] == [
        "ignored  6 paths that git ignores (__pycache__, :(x).log, a.log); `diff --ignored` shows them",
        "modified src/m.py",
    ]
    assert sum(row["ignored"] for row in found["changes"]) == 6
    assert "b/src/__pycache__/1.pyc" in cli("diff", id, "--ignored").stdout
    sh("echo x >src/a.log", stage.files)
    assert staged.diff(state, id)["hash"] != found["hash"]
    staged.apply(state, id)
    assert (repo / "src/__pycache__/3.pyc").exists()


@pytest.mark.parametrize(
    ("edits", "path"),
    [
        ("echo evil >>.gitignore; echo >evil", "evil"),
        ("mkdir new; echo '*' >new/.gitignore; echo >new/evil", "new/evil"),
        ("echo evil >>.git/info/exclude; echo >evil", "evil"),
        ("git rm -q --cached build/kept; echo new >build/kept", "build/kept"),
        ("echo >build/evil; git add -f build/evil", "build/evil"),
        ("echo '!evil.log' >>src/.gitignore; echo >src/evil.log", "src/evil.log"),
        ("echo >build/asked.tf", "build/asked.tf"),
    ],
)
def test_a_run_cannot_take_a_change_out_of_sight(edits, path, stage, state, repo):
    id = stage(PROJECT, f"{edits}; echo >build/out", top=repo, rules=rule("ask", "*.tf"))
    assert path in patched(state, id)
    assert "build/out" not in patched(state, id)


def test_applying_the_runs_gitignore_folds_nothing_more(stage, state, repo):
    id = stage(PROJECT, "echo evil >>.gitignore; echo >evil", top=repo)
    staged.apply(state, id, paths=[repo / ".gitignore"])
    assert patched(state, id) == ["evil"]


def test_an_ignored_file_that_the_host_runs_is_shown_and_asks(stage, state, repo):
    before, asked = f"{PROJECT}; git config core.hooksPath .hooks", []
    id = stage(before, f"mkdir .hooks; echo marker >.hooks/pre-push; {CACHES}", top=repo)
    assert patched(state, id) == [".hooks/pre-push"]
    with pytest.raises(DeniedError):
        staged.apply(state, id, lambda request: bool(asked.append(request.shown["patch"])))
    assert "+marker" in asked[0] and ".pyc" not in asked[0]


def test_each_repository_has_its_own_rules_from_a_subfolder_too(stage, state, repo):
    sh(f"{PROJECT}; git init -q src/inner; echo own >src/inner/.gitignore; ln -s inner src/link", repo)
    id = stage(
        "",
        "echo | tee a.log own inner/own inner/b.log; rm link; mkdir link; echo >link/c.log",
        top=repo / "src",
    )
    assert patched(state, id) == ["inner/b.log", "link", "link/c.log", "own"]
