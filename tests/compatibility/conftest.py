"""The frozen samples, a folder for each release. Never edit one: if a test fails, users' files would too."""

import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("samples/*/facts.json"))
CHAINS = sorted(path.parent for path in Path(__file__).parent.glob("samples/**/chain.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def samples(request, tmp_path):
    return working_copy(request.param, tmp_path)


@pytest.fixture(params=CHAINS, ids=lambda folder: folder.parent.name)
def chain(request, tmp_path):
    """A stage that continues another."""
    return working_copy(request.param, tmp_path)


def working_copy(folder, tmp_path):
    """A copy to work on, with the modes that the product gave, whatever the checkout's are."""
    copy = shutil.copytree(folder, tmp_path / "samples", symlinks=True, copy_function=shutil.copyfile)
    for path in copy.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else 0o644)
    return copy


@pytest.fixture
def facts(samples):
    """What the release said about its samples as it made them."""
    return json.loads((samples / "facts.json").read_text())


@pytest.fixture
def state(samples, fumehood_home):
    """The state folder as that release left it, but for staged changes."""
    for name in ("logs", "pins", "results", "budgets.sqlite"):
        shutil.move(samples / name, fumehood_home / name)
    shutil.move(samples / "throwaway-test-only.key", fumehood_home / "signing.key")
    (fumehood_home / "signing.key").chmod(0o600)
    return fumehood_home


@pytest.fixture
def data(cli):
    """The JSON that a command prints."""

    def run(command, *args, status=0):
        done = cli(command, "--json", *args)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def refused_as_newer(cli):
    """Checks that a command says so, and leaves the file as it was."""

    def check(file, *command, status=125):
        before = file.read_bytes()
        done = cli(*command)
        assert done.returncode == status, done.stderr
        assert "newer" in done.stderr and "upgrade" in done.stderr and "Traceback" not in done.stderr
        assert file.read_bytes() == before

    return check
