"""Environment values stay out of the log, however many there have been."""

import random
import sys
import tracemalloc

import pytest

import fumehood
from fumehood.errors import SetupError
from fumehood.evidence import redaction
from fumehood.evidence.redaction import Redactor


def redactor(values):
    made = Redactor()
    made.add(values)
    return made


@pytest.mark.parametrize("kept", [1, 16])
def test_overlapping_values_leave_no_remnant(monkeypatch, kept):
    monkeypatch.setattr(redaction, "MAX_KEPT", kept)
    scrub = redactor(["abcdefgh", "efghijkl", "cdefgh", "true", ""]).scrub
    assert scrub("true abcdefghijkl, abcdefgh") == "true [redacted], [redacted]"


def test_hashed_values_are_found_exactly_where_they_are(monkeypatch):
    monkeypatch.setattr(redaction, "MAX_KEPT", 0)
    chance = random.Random(12)
    for _ in range(60):
        stem = "".join(chance.choices("abé", k=500))
        sizes = chance.choices([5, 6, 7, 47, 48, 49, 383, 384, 385, 499], k=12)
        values = [stem[: size - 1] + chance.choice("abc") for size in sizes]
        text = "".join(chance.choice([value, value[:-1], value[1:], " "]) for value in values)
        covered = {
            at
            for value in values
            for start in range(len(text))
            if len(value) >= 6 and text.startswith(value, start)
            for at in range(start, start + len(value))
        }
        left = "".join(letter for at, letter in enumerate(text) if at not in covered)
        assert redactor(values).scrub(text).replace("[redacted]", "") == left


def test_the_work_for_a_text_does_not_grow_with_the_number_of_values():
    def steps(count):
        scrub, lines = redactor(f"token-{number:06}" for number in range(count)).scrub, []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert scrub("--key=token-000299 token-") == "--key=[redacted] token-"
        finally:
            sys.settrace(before)
        return len(lines)

    assert steps(3000) == steps(300)


def test_long_values_are_not_kept():
    tracemalloc.start()
    try:
        made = redactor(f"{number:06}" * 5000 for number in range(1000))
        assert tracemalloc.get_traced_memory()[0] < 1000 * 30_000 / 20
    finally:
        tracemalloc.stop()
    assert made.scrub("-" + "000999" * 5000 + "-") == "-[redacted]-"


def test_a_value_past_the_bound_is_refused_and_none_is_forgotten(monkeypatch):
    monkeypatch.setattr(redaction, "MAX_VALUES", 20)
    made = redactor(values := [f"value-{number:02}" for number in range(20)])
    made.add(values)
    with pytest.raises(SetupError, match="20 different environment values"):
        made.add(["one more"])
    assert {made.scrub(value) for value in values} == {"[redacted]"}


def test_an_earlier_commands_value_stays_out_of_a_later_ones_arguments():
    values = [f"fake-secret-{number}-x" for number in range(40)]
    with fumehood.Sandbox() as box:
        for value in values:
            box.run(["true"], env={"TOKEN": value})
        box.run(["true", *values, "fake-secret-40-x"])
        last = [event for event in box.events() if event["type"] == "exec.start"][-1]
    assert last["argv"] == ["true", *["[redacted]"] * 40, "fake-secret-40-x"]
