"""A fake home, and a reader of plans that also checks what the launcher relies on."""

import os
from pathlib import Path

import msgspec
import pytest

from fumehood.planner.environment import CONSULTED
from fumehood.planner.planner import make_plan
from fumehood.policy import Policy


class Planned:
    def __init__(self, plan):
        self.plan = plan
        self.env = {os.fsdecode(name): os.fsdecode(value) for name, value in plan.env.items()}
        self.links, self.files = dict(plan.symlinks), dict(plan.files)
        msgspec.msgpack.encode(plan)
        for index, mount in enumerate(plan.mounts):
            assert not any(m.target.startswith(mount.target + "/") for m in plan.mounts[:index])
            assert not any(mount.target.startswith(link + "/") for link in self.links)
            if mount.source:
                assert os.path.realpath(mount.source) == mount.source
            if mount.kind in ("pin", "protect", "hide"):
                assert os.path.lexists(mount.target)

    def of_kind(self, kind):
        return {Path(mount.target) for mount in self.plan.mounts if mount.kind == kind}

    def access(self, path):
        """What the plan allows at a host path: write, read or None."""
        access = None
        for mount in self.plan.mounts:
            if mount.kind != "pin" and Path(path).is_relative_to(mount.target):
                access = {"write": "write", "read": "read", "system": "read", "protect": "read"}.get(
                    mount.kind
                )
        return access


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    folder.mkdir()
    for name in CONSULTED:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    return folder


@pytest.fixture
def plan(workspace, fumehood_home):
    def make(at=workspace, state=fumehood_home, policy=None, **filesystem):
        policy = policy or Policy.from_dict({"filesystem": filesystem})
        return Planned(make_plan(policy, at and str(at), str(state)))

    return make


@pytest.fixture
def touch():
    def make(folder, *names):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch(0o755)
        return folder

    return make
