import os
import random
import shlex

import msgspec
import pytest

from fumehood.ipc.plan import HOME, Mount, Plan
from fumehood.planner.attempts import Attempt
from fumehood.planner.planner import make_plan
from fumehood.planner.refusals import Refusals
from fumehood.policy import Policy


@pytest.fixture
def root(tmp_path):
    """Stands for /proc/PID/root."""
    for folder in (HOME, f"{tmp_path}/scratch"):
        os.makedirs(f"{tmp_path}/root{folder}")
    return f"{tmp_path}/root"


@pytest.fixture
def infer(tmp_path, workspace, outside, root):
    """Judges a path that starts at the workspace."""
    for name in ("workspace/.env", "workspace/keys/a", "workspace/ops/infra/a", "data/a", "scratch/host/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    mounts = (
        Mount("proc", "/proc"),
        Mount("scratch", HOME),
        Mount("scratch", f"{tmp_path}/scratch"),
        Mount("read", f"{tmp_path}/data", f"{tmp_path}/data"),
        Mount("write", str(workspace), str(workspace)),
        Mount("hide", f"{workspace}/.env", is_dir=False, why="filesystem.hide"),
        Mount("hide", f"{workspace}/keys", why="filesystem.hide"),
        Mount("pin", f"{workspace}/ops"),
        Mount("protect", f"{workspace}/ops/infra", why="filesystem.protect"),
    )
    fields = {
        "network": "disabled",
        "watch": True,
        "uid": 1,
        "gid": 1,
        "symlinks": (),
        "files": (),
        "env": {},
    }
    plan = Plan(mode="workspace-write", workspace=str(workspace), mounts=mounts, **fields)

    def judge(intent, path, **changes):
        attempt = Attempt(intent, os.path.join(workspace, path))
        return Refusals(msgspec.structs.replace(plan, **changes)).infer(attempt, root)

    return judge


@pytest.mark.parametrize(
    ("intent", "path", "code"),
    [
        ("read", "../outside/canary", "not_granted"),
        ("read", "../outside/missing", None),
        ("read", "../missing/../outside/canary", None),
        ("read", "..", None),
        ("write", "../outside/new", "not_granted"),
        ("write", "../missing/new", None),
        ("delete", "../outside/missing", None),
        ("read", "../data/a", None),
        ("write", "../data/a", "read_only"),
        ("delete", "../data/a", "read_only"),
        ("create", "../data/a", None),
        ("create", "../data/__pycache__", None),
        ("write", "new", None),
        ("read", ".env", "hidden"),
        ("write", ".env", "hidden"),
        ("look", ".env", None),
        ("look", "keys/a", "hidden"),
        ("read", "keys/missing", None),
        ("read", "ops/infra/a", None),
        ("change", "ops/infra/a", "protected"),
        ("create", "ops/infra/new", "protected"),
        ("write", "ops/new", None),
        ("move", "ops", "protected"),
        ("write", "../scratch/new", None),
        ("read", "../scratch/host/a", "not_granted"),
        ("write", "../scratch/host/new", "not_granted"),
        ("read", f"{HOME}/.profile", None),
        ("write", f"{HOME}/missing/new", None),
        ("read", "/sys/devices", None),
        ("read", "/proc/self/status", None),
        ("look", "/etc/shadow", "not_granted"),
    ],
)
def test_an_attempt_is_judged_as_the_mounts_would(infer, intent, path, code):
    denial = infer(intent, path)
    assert (denial and denial.code) == code


def test_project_files_above_the_workspace_are_probes_but_other_files_are_not(infer, tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "notes.txt").touch()
    assert infer("read", "../pyproject.toml") is None
    assert infer("read", "../notes.txt").code == "not_granted"


def test_symlinks_are_followed_as_the_workload_sees_them(infer, workspace, outside, root):
    os.symlink(outside, f"{root}{HOME}/out")
    (workspace / "home").symlink_to(HOME)
    (workspace / "loop").symlink_to("loop")
    assert infer("read", "home/out/canary").resource == str(outside / "canary")
    assert infer("read", "/short/.env", symlinks=(("/short", str(workspace)),)).code == "hidden"
    assert infer("read", "loop") is None


def test_the_remedy_is_the_narrowest_grant(infer, outside):
    assert infer("read", "../outside/canary").remedy == f"add --read {outside}/canary"
    assert infer("write", "../outside/canary").remedy == f"add --write {outside}/canary"
    assert infer("write", "../outside/new").remedy == f"add --write {outside}"
    assert infer("delete", "../outside/canary").remedy == f"add --write {outside}"


def test_the_remedy_names_the_entry_to_remove(infer):
    hidden, protected = infer("read", "keys/a"), infer("move", "ops")
    assert (hidden.rule, protected.rule) == ("filesystem.hide", "filesystem.protect")
    assert "keys from --hide" in hidden.remedy
    assert "ops/infra from --protect" in protected.remedy


@pytest.mark.parametrize("path", ["/new", "/etc/new", "/dev/new", "../outside/new"])
def test_no_remedy_offers_a_grant_that_is_too_wide(infer, outside, monkeypatch, path):
    monkeypatch.setenv("HOME", str(outside))
    assert not infer("create", path).remedy.startswith("add")


def test_a_read_only_workspace_points_at_the_mode(infer, workspace):
    mounts = (Mount("read", str(workspace), str(workspace)),)
    assert infer("write", "new", mode="read-only", mounts=mounts).remedy == "use --mode workspace-write"


def test_odd_names_stay_one_word_and_valid_text(infer, outside):
    odd, raw = outside / "it's $(a b); é", outside / os.fsdecode(b"\xff")
    odd.touch()
    raw.touch()
    assert shlex.split(infer("read", odd).remedy) == ["add", "--read", str(odd)]
    assert b"\\\\xff" in msgspec.json.encode(infer("read", raw))


def test_random_paths_are_resolved_as_the_kernel_would(infer, workspace, outside):
    (workspace / "out").symlink_to("../outside")
    (workspace / "up").symlink_to("..")
    rng, seen = random.Random(3), 0
    for _ in range(1500):
        parts = rng.choices(["..", ".", "out", "up", "workspace", "outside", "ops"], k=rng.randint(1, 4))
        path = workspace.joinpath(*parts, "canary")
        if path.exists():
            seen += 1
            assert infer("read", path).resource == str(outside / "canary")
        else:
            assert infer("read", path) is None
    assert seen > 20


@pytest.mark.parametrize(
    ("intent", "path"),
    [
        ("read", "../outside/canary"),
        ("write", "../outside/new"),
        ("delete", "../outside/canary"),
    ],
)
def test_a_plan_made_with_the_remedy_allows_the_attempt(repo, outside, root, fumehood_home, intent, path):
    def judge(**filesystem):
        plan = make_plan(Policy.from_dict({"filesystem": filesystem}), str(repo), str(fumehood_home))
        return Refusals(plan).infer(Attempt(intent, f"{repo}/{path}"), root)

    _, flag, grant = shlex.split(judge().remedy)
    assert judge(**{flag.removeprefix("--"): [grant]}) is None


def test_no_remedy_offers_the_state_folder(repo, root, fumehood_home):
    plan = make_plan(Policy.from_dict({}), str(repo), str(fumehood_home))
    denial = Refusals(plan, str(fumehood_home)).infer(Attempt("read", str(fumehood_home)), root)
    assert "no sandbox may see" in denial.remedy
