import contextlib
import random

import pytest

from fumehood.errors import PolicyError
from fumehood.model import format_duration, format_size
from fumehood.policy.units import parse_duration, parse_size

NEVER_VALID = [
    0,
    "0",
    -1,
    "-1",
    True,
    None,
    [],
    "",
    "nan",
    "inf",
    float("nan"),
    float("inf"),
    10**400,
    "9" * 99,
]


@pytest.mark.parametrize(
    "written", ["2G", "2g", "2 GiB", "2gib", "2Gi", " 2048m ", "2\u00a0GiB", 2**31, "2147483648"]
)
def test_binary_sizes_agree_however_written(written):
    assert parse_size(written) == 2**31


def test_gb_is_decimal_and_fractions_are_exact():
    assert [parse_size(size) for size in ("2GB", "4.1GB", ".5K")] == [2 * 10**9, 4_100_000_000, 512]


@pytest.mark.parametrize("written", ["1h30m", "1h 30min", "90m", "1.5 hours", "5400S", "5400", 5400, 5400.0])
def test_durations_agree_however_written(written):
    assert parse_duration(written) == 5400


@pytest.mark.parametrize(
    "written", [*NEVER_VALID, "1,5G", "2 GiBs", "1G1M", "1 024", "2PiB", "G", 0.5], ids=type
)
def test_a_wrong_size_is_refused_with_a_remedy(written):
    with pytest.raises(PolicyError) as caught:
        parse_size(written)
    assert caught.value.remedy


@pytest.mark.parametrize("written", [*NEVER_VALID, "1h30", "6M", "1:30", "1.2.3s", "1s.", "9999w"], ids=type)
def test_a_wrong_or_ambiguous_duration_is_refused_with_a_remedy(written):
    with pytest.raises(PolicyError) as caught:
        parse_duration(written)
    assert caught.value.remedy


def test_a_caller_may_allow_zero():
    assert parse_duration("0s", least=0) == 0


def test_amounts_are_shown_as_people_write_them():
    assert list(map(format_size, (0, 1023, 1536, 2**31))) == ["0B", "1023B", "1.5KiB", "2GiB"]
    assert list(map(format_duration, (0, 0.25, 1.5, 5400, 604800))) == ["0s", "250ms", "1.5s", "1h30m", "7d"]


def test_what_is_shown_reads_back():
    rng = random.Random(1)
    for _ in range(1000):
        seconds = rng.randint(1, 10 ** rng.randint(1, 11)) / 1000
        assert parse_duration(format_duration(seconds)) == seconds
        size = rng.randint(1, 2 ** rng.randint(1, 50))
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
def test_any_text_is_a_positive_amount_or_a_policy_error(parse):
    rng = random.Random(2)
    for _ in range(3000):
        with contextlib.suppress(PolicyError):
            assert parse("".join(rng.choices("00129..,- eGiBmsh\0\u00b2\u0663", k=rng.randint(0, 6)))) > 0
