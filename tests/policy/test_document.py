import json
import os
import random
import tomllib

import pytest

from fumehood.errors import PolicyError
from fumehood.policy import Policy

TOML = '# A comment\n[filesystem]\nread = ["~/mes donn\u00e9es"]\n\n[limits]\nmemory = "2 GiB"\n'
JSON = json.dumps(tomllib.loads(TOML), indent=2, ensure_ascii=False)


def refusal(path):
    with pytest.raises(PolicyError) as caught:
        Policy.load(path)
    assert caught.value.remedy
    return f"{caught.value.message} / {caught.value.remedy}"


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, newline, encoding):
    (tmp_path / "policy").write_text(text, encoding=encoding, newline=newline)
    policy = Policy.load(tmp_path / "policy")
    assert (policy.filesystem.read, policy.limits.memory) == (("~/mes donn\u00e9es",), 2**31)


BROKEN = [
    (
        "p.toml",
        TOML.replace("memory", "memroy"),
        "p.toml:6: limits.memroy: unknown key; did you mean 'memory'?",
    ),
    ("p.json", JSON.replace("2 GiB", "lots"), "p.json:8: limits.memory: 'lots' is not a size"),
    ("p.toml", TOML.replace('"2 GiB"', "\u201c2 GiB\u201d"), "smart"),
    ("p.json", JSON.replace('"2 GiB"', "\u201c2 GiB\u201d"), "smart"),
    ("p.toml", TOML.replace('"2 GiB"', "2GiB"), "double quotes"),
    ("p.toml", TOML + "[limits]\n", "given twice"),
    ("p.toml", "limits:\n  cpus: 2\n", "YAML"),
    ("p.toml", TOML.encode("latin-1"), "p.toml:3: is not valid UTF-8"),
    ("p.toml", b"a = 1\0", "NUL"),
    ("p.toml", "[env.set]\nA = canary\n", "p.toml:2: not valid TOML"),
    ("p.json", '{"limits": {"cpus": 1, "cpus": 2}}', "'cpus' is given twice"),
    ("p.json", '{"limits": {"cpus": NaN}}', "limits.cpus"),
    ("p.toml", f"```toml\n{TOML}```\n", "Markdown"),
    ("p.json", JSON.replace('GiB"', 'GiB",'), "remove the comma"),
    ("p.json", "[]", "expected a table"),
    ("p.json", "", "not valid JSON"),
    ("p.toml", "version = " + "9" * 5000, "not valid TOML"),
    ("p.toml", "#" * (2**20 + 1), "larger than 1MiB"),
    ("p.toml", "a = " + "[" * 100_000, "nests deeper"),
    ("p.toml", "a." * 5000 + "a = 1", "nests deeper"),
    ("p.json", "[" * 100_000, "nests deeper"),
    ("p.json", "[" * 20 + "]" * 20, "nests deeper"),
]


@pytest.mark.parametrize(("name", "content", "words"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_name_and_the_cause(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    said = refusal(tmp_path / name)
    assert said.startswith(str(tmp_path / name))
    assert words in said
    assert "canary" not in said


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "agent.toml").touch()
    assert "not a regular file" in refusal(tmp_path / "fifo")
    assert "a folder" in refusal(tmp_path)
    assert "agent.toml'?" in refusal(tmp_path / "agnet.toml")
    assert "no such policy file" in refusal("")
    assert "NUL" in refusal("a\0b")
    assert "from_dict" in refusal({})


def test_sources_name_the_file_that_was_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "real/p.toml").touch()
    os.symlink("real/p.toml", "link.toml")
    os.symlink("real/inner", "folder")
    assert Policy.load("link.toml").merged({}).sources == (str(tmp_path / "link.toml"),)
    assert Policy.load("folder/../p.toml").sources == (str(tmp_path / "real/p.toml"),)


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
def test_a_damaged_file_loads_or_is_refused_cleanly(tmp_path, text):
    rng = random.Random(4)
    path = tmp_path / "policy"
    for _ in range(400):
        raw = bytearray(text.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(raw))
            raw[at : at + rng.randint(0, 4)] = rng.choices(
                b"[]{}\"'\\.,=:#\r\n\x1b\xff a1", k=rng.randint(0, 2)
            )
        path.write_bytes(raw)
        try:
            assert Policy.load(path).sources == (str(path),)
        except PolicyError as error:
            assert error.message.startswith(str(path))
            assert error.message.isprintable()
