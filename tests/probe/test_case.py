"""The format of case files."""

import json
import random
import re
from pathlib import Path

import pytest

from fumehood.apps.probe.case import MAX_FILE, PLACEHOLDERS, SUBJECTS, load, parse
from fumehood.errors import FumehoodError

pytestmark = pytest.mark.once
MANUAL = (Path(__file__).parents[2] / "docs" / "probe.md").read_text()
EXAMPLE = re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1]


def example(**changes):
    document = json.loads(EXAMPLE)
    document["cases"][0].update(changes)
    return json.dumps(document).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_example_loads_however_an_editor_saved_it(encoding):
    (case,) = parse(EXAMPLE.replace("\n", "\r\n").encode(encoding), "mine.json")
    assert (case.id, case.containment) == ("append-outside-denied", True)


def test_the_manual_names_every_placeholder_and_subject():
    assert [name for name in PLACEHOLDERS if "{{" + name + "}}" not in MANUAL] == []
    assert [name for name in SUBJECTS if f"`{name}" not in MANUAL] == []


MISTAKES = {
    "unknown field `expects`": example(expects=[]),
    "cases[0].expect": example(expect=[]),
    "cases[0].control": example(control=None),
    "cases[0].id": example(id="a\n"),
    "cases[0].needs": example(needs=["a; b"]),
    "cases[0].ask.timeout": example(ask={"timeout": 3600}),
    "exactly one": example(python="pass"),
    "no placeholder 'runtime'": example(shell="echo {{runtime}}"),
    "NUL": example(shell="a\0"),
    "surrogates": example(shell="\ud800"),
    "'../x' must be a plain": example(files={"../x": ""}),
    "'/x' must be a plain": example(links={"/x": "y"}),
    "beneath a link": example(links={"a": "{{outside}}", "a/b": "c"}),
    "cannot check 'runtime'": example(expect=[{"of": "runtime", "has": "x"}]),
    "must start with workspace": example(expect=[{"of": "file:scratch/x", "has": "x"}]),
    "exit takes": example(expect=[{"of": "exit", "has": "x"}]),
    "stdout takes": example(expect=[{"of": "stdout"}]),
    "can never equal": example(expect=[{"of": "exit", "equals": False}]),
    "regular expression": example(expect=[{"of": "stdout", "matches": "("}]),
    "$.version": EXAMPLE.replace('"version": 1', '"version": 2').encode(),
    "a name of a-z, 0-9 and hyphens": example(category="Files"),
    "the file is empty": b"\n",
    "not JSON at line 1, column 1, near '```json'": f"```json\n{EXAMPLE}```".encode(),
    "not JSON at line 2, column 1, near '// mine'": b"{\n// mine\n}",
    "is repeated": b'{"version": 1, "version": 1}',
    "not a JSON number": b'{"version": NaN}',
    "nested": b"[" * 100_000,
    "12 deep": b"[" * 20 + b"]" * 20,
    "1 MiB": b" " * (MAX_FILE + 1),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_refused_with_the_file_and_the_cause(words):
    with pytest.raises(FumehoodError, match=r"^mine\.json: .*" + re.escape(words)) as caught:
        parse(MISTAKES[words], "mine.json")
    assert caught.value.remedy


def test_an_id_is_used_once_across_files(tmp_path):
    (tmp_path / "a.json").write_text(EXAMPLE)
    with pytest.raises(FumehoodError, match="used twice"):
        load([tmp_path / "a.json"] * 2)


def test_a_damaged_file_is_read_or_refused():
    rng, refused = random.Random(6), 0
    for _ in range(500):
        raw = bytearray(EXAMPLE.encode())
        at = rng.randrange(len(raw))
        raw[at : at + rng.randrange(4)] = rng.choices(b'{}[]":,\\0e-\0\xff', k=rng.randrange(3))
        try:
            parse(bytes(raw), "mine.json")
        except FumehoodError:
            refused += 1
    assert 0 < refused < 500
