import pytest
from stages import sh

import fumehood
from fumehood import Policy
from fumehood.model import new_id
from fumehood.workspace.staging import layers
from fumehood.workspace.staging.creation import begin


@pytest.fixture
def state(fumehood_home):
    return str(fumehood_home)


@pytest.fixture
def stage(fumehood_home, workspace):
    """Makes a stage by copy, edits it, and gives its ID."""

    def make(before, edits, top=workspace, protect=(), **policy):
        sh(before, top)
        files = {"mode": "staged", "protect": list(protect)}
        policy = Policy.from_dict({"filesystem": files, "approvals": {"timeout": "5s"}, **policy})
        begin(str(fumehood_home), id := new_id("sb"), str(top), policy, overlay=False, hidden={})
        make.files = fumehood_home / "staged" / id / "files"
        sh(edits, make.files)
        return id

    return make


@pytest.fixture
def run(workspace):
    """Runs a script in a real staged sandbox, and gives its ID."""

    def staged(script, top=workspace, staging=None):
        files = {"mode": "staged"} | ({"staging": staging} if staging else {})
        policy = Policy.from_dict({"filesystem": files, "approvals": {"timeout": "5s"}})
        staged.result = result = fumehood.run(["sh", "-ec", script], policy, top)
        assert result.exit_code == 0, result.stdout + result.stderr
        return result.sandbox_id

    return staged


@pytest.fixture
def all_is_large(monkeypatch):
    """Every folder that may stay in the overlay's lower layer does."""
    monkeypatch.setattr(layers, "LARGE", (0, layers.LARGE[1]))
