"""docs/reference.md is what the code generates, and leaves nothing out."""

import re
import runpy
import subprocess
import sys

import msgspec
import pytest

import fumehood
from examples import ROOT
from fumehood.cli.main import COMMANDS
from fumehood.policy.reader import all_keys
from fumehood.policy.schema import FORMAT

pytestmark = pytest.mark.once
PAGE = (ROOT / "docs/reference.md").read_text()


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "scripts/reference.py"))


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)[1]


def test_the_page_is_what_the_code_generates(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/reference.py", tmp_path / "page.md"], check=True)
    assert (tmp_path / "page.md").read_text() == PAGE, "docs/reference.md is stale: run `make reference`"


def test_every_policy_key_is_listed_under_its_table():
    for table, *inner in all_keys(FORMAT):
        if inner:
            assert f"`{inner[-1]}`" in section(rf"`\[+{table}(?:\.NAME)?\]+`"), (table, *inner)
        else:
            assert re.search(rf"^(- `|### `\[+){table}\b", PAGE, re.M), table


def test_a_key_with_no_meaning_stops_the_generator(generator):
    with pytest.raises(SystemExit, match=r"Example\.bare is a policy key"):
        generator["meaning"](Example, "bare")
    assert generator["meaning"](Example, "above") == "on the line above"
    assert generator["meaning"](Example, "beside") == "on the same line"


class Example(msgspec.Struct):
    #: on the line above
    above: int
    beside: int  #: on the same line
    bare: int  # a remark


def test_every_command_and_exported_name_is_listed():
    assert re.findall(r"^- `(\w+)", section("Commands"), re.M) == list(COMMANDS)
    missing = set(fumehood.__all__) - set(re.findall(r"^- `(\w+)", section("Python"), re.M))
    assert not missing, "add these to tests/compatibility/surface.txt, and run `make reference`"


def test_every_variable_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    used, listed = (set(re.findall(r"FUMEHOOD_[A-Z_]+", text)) for text in (source, section("Variables")))
    assert used == listed, "edit VARIABLES in scripts/reference.py, and run `make reference`"
