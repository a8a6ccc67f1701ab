"""The table in fuzz/, without atheris: it must keep up with the parsers."""

import sys
from pathlib import Path
from random import Random

import pytest

import fumehood
from fumehood.errors import PolicyError

sys.path.insert(0, str(Path(__file__).parents[1]))
from fuzz import documents, traffic
from fuzz.mutations import reshaped
from fuzz.targets import TARGETS, Target

del sys.path[0]


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_accepts_its_seeds_and_survives_small_changes(name):
    target, random = TARGETS[name], Random(0)
    assert target.seeds
    for seed in target.seeds:
        target.check(seed)
        for _ in range(10):
            at = random.randrange(len(seed))
            target.accepts(seed[:at])
            target.accepts(seed[:at] + random.randbytes(1) + seed[at + 1 :])
            target.accepts(reshaped(seed, random) or b"")


def test_every_protocol_is_reached_by_a_seed():
    folder, reached = Path(fumehood.__file__).parent / "protocols", set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: reached.add(frame.f_code.co_filename))
    try:
        for target in TARGETS.values():
            for seed in target.seeds:
                target.check(seed.replace(b"select", b"SELECT").replace(b"table", b"TABLE"))  # past the cache
    finally:
        sys.setprofile(before)
    modules = {str(path) for path in folder.rglob("*.py") if "def " in path.read_text()}
    assert modules and modules - reached == set()


def test_only_a_stated_refusal_with_a_printable_remedy_passes():
    def raising(error):
        def check(_):
            raise error

        return Target(check, (PolicyError,), [])

    assert raising(PolicyError("wrong", "correct it")).accepts(b"") is False
    with pytest.raises(KeyError):
        raising(KeyError()).accepts(b"")
    for error in (PolicyError("wrong"), PolicyError("\x1b[2J", "correct it")):
        with pytest.raises(AssertionError):
            raising(error).accepts(b"")


def test_a_parser_that_depends_on_the_split_is_caught():
    assert traffic.at_any_split(b"".join, b"abc") == b"abc"
    with pytest.raises(AssertionError):
        traffic.at_any_split(len, b"abc")


@pytest.mark.parametrize("data", [b'include = ["a"]', b'[compartments.a]\npolicy = "a"'])
def test_an_input_that_names_another_file_is_not_loaded(data):
    assert documents.self_contained(b"version = 1")
    with pytest.raises(PolicyError, match="names another file"):
        documents.self_contained(data)
