import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fumehood.apps.compose.file import load
from fumehood.errors import FumehoodError

TWO = 'version = 1\n[compartments.b]\ncommand = "true"\n[compartments.a]\ncommand = "true"\n'
WIRE = '[channels.{}]\nfrom = "a"\nto = "b"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TWO.replace("version = 1", ""), "version is missing"),
        ("later = 1\nversion = 2", "newer than this Fumehood"),
        ("version = 1\n[compartments]", "1 to 32 compartments"),
        (TWO + "comand = 1", "did you mean 'command'"),
        (TWO + "[compartments.c]\ncommand = []", "no command"),
        (TWO + '[compartments."\\u001b"]', r"'\\x1b' is not a name"),
        (TWO + 'restart = { on = "exit" }', "max is missing"),
        (TWO + 'policy = "gone.toml"', "compartments.a.policy: .*no such policy file"),
        (TWO + "policy.netwrk = 1", "compartments.a.policy: netwrk"),
        (TWO + 'policy.filesystem.mode = "staged"', "needs a workspace"),
        (TWO + WIRE.format("x").replace('"b"', '"c"'), "no compartment 'c'"),
        (TWO + WIRE.format("x").replace('"b"', '"a"'), "back to its sender"),
        (TWO + WIRE.format("x") + 'max_message = "1GiB"', "64MiB at most"),
        (TWO + WIRE.format("x-y") + WIRE.format("x_y"), "CHANNEL_X_Y"),
        (TWO + "".join(WIRE.format(f"x{n}") for n in range(13)), "over 12 channels"),
    ],
)
def test_a_mistake_is_named_with_a_remedy(text, words, tmp_path):
    (file := tmp_path / "compose.toml").write_text(text)
    with pytest.raises(FumehoodError, match=words) as error:
        load(str(file))
    assert error.value.remedy and str(file) in error.value.message


KEYS = st.sampled_from(["command", "policy", "workspace", "restart", "max", "from", "to", "include", "env"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["a", "b", "", "\0", "1s"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(KEYS, VALUES, max_size=1))
def test_any_data_is_read_or_refused_in_words(tmp_path, compartment, channel):
    parts = {"a": {"command": "true", **compartment}, "b": {"command": "true"}}
    data = {"version": 1, "compartments": parts, "channels": {"x": {"from": "a", "to": "b", **channel}}}
    (file := tmp_path / "compose.json").write_text(json.dumps(data))
    try:
        assert list(load(str(file)).compartments) == ["a", "b"]
    except FumehoodError as error:
        assert error.remedy
