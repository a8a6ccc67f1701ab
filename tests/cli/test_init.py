import argparse
import os
import re
import tomllib
from pathlib import Path

import pytest

from fumehood.cli.init import STARTER, init, init_arguments
from fumehood.errors import PolicyError
from fumehood.policy import Policy


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(*argv):
    parser = argparse.ArgumentParser()
    init_arguments(parser)
    return init(parser.parse_args(argv))


def test_init_writes_a_policy_that_loads_and_says_how_to_use_it(capsys):
    assert run_init() == 0
    assert Policy.load("fumehood.toml").network.mode == "disabled"
    assert "fumehood run --policy fumehood.toml --" in capsys.readouterr().err


def test_every_commented_setting_is_valid_once_uncommented():
    starter = STARTER.replace("preset:pip", "preset:openai")  # which reads no settings of this machine
    policy = Policy.from_dict(tomllib.loads(re.sub(r"(?m)^# (\w+ = |\[)", r"\1", starter)))
    assert policy.limits.processes == 512


def test_the_suggested_command_quotes_the_file_name(capsys):
    run_init("my policy.toml")
    assert "--policy 'my policy.toml'" in capsys.readouterr().err


def test_a_dash_prints_the_policy_and_writes_nothing(capsys):
    assert run_init("-") == 0
    assert (capsys.readouterr().out, os.listdir()) == (STARTER, [])


def test_init_never_overwrites_or_follows_a_symlink():
    Path("mine.toml").write_text("mine")
    os.symlink("absent", "link.toml")
    for name in ("mine.toml", "link.toml"):
        with pytest.raises(PolicyError, match="already exists"):
            run_init(name)
    assert Path("mine.toml").read_text() == "mine"
    assert not os.path.exists("absent")


@pytest.mark.parametrize("name", ["missing/p.toml", "p.json", ""])
def test_an_unusable_name_is_refused_with_a_remedy(name):
    with pytest.raises(PolicyError) as caught:
        run_init(name)
    assert caught.value.remedy
    assert os.listdir() == []
