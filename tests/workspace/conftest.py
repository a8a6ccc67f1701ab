import pytest
from stages import sh

from fumehood import Policy
from fumehood.model import new_id
from fumehood.workspace.stage import begin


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
