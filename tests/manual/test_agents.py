"""Scripts stand in for the agents' programs. tests/integrations runs the real ones."""

import tomllib

import pytest

from examples import Reader

pytestmark = pytest.mark.once


class ProfileReader(Reader):
    def load(self, path):
        if "command" not in tomllib.loads(path.read_text()):  # the page runs its profile
            super().load(path)


def test_the_examples_work(workspace, scripted_agents):
    ProfileReader(workspace, env=scripted_agents).follow("docs/agents.md")
    lines = (workspace / "started").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["claude", "claude", "helper"]
    assert lines[1].endswith("-p Fix the failing test") and lines[2] == "helper --no-prompts"
