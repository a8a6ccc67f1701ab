"""`during`: the hours and weekdays in which a rule holds, by the clock on the wall in one zone."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.reader import Table, as_list, did_you_mean, expected, nearest, shown, text

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

DAY = 86400
WEEK = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAYS = tuple(day[:3] for day in WEEK)
_TIME_HINT = 'write a time on the 24-hour clock, such as "02:00" or "18:30"'
_DAYS_HINT = 'write days such as ["sat", "sun"], or a range such as "mon-fri"'
_ZONE_HINT = 'write an IANA name such as "Europe/Berlin", or "UTC"'


class During(msgspec.Struct, frozen=True):
    """Seconds after midnight, from `start` and up to `end`. With neither, the whole day."""

    start: int | None = msgspec.field(default=None, name="from")  #: such as `"22:00"`
    end: int | None = msgspec.field(default=None, name="to")  #: not included; may be past midnight
    zone: str | None = None  #: an IANA name; default: UTC or this machine's, whichever is stricter
    days: tuple[str, ...] = DAYS  #: such as `"mon-fri"`; default: all

    def holds(self, at: float, local: bool = False) -> bool:
        """With no zone, by UTC or else by the machine's `local` clock."""
        from datetime import UTC, datetime

        name = self.zone or (None if local else "UTC")
        now = datetime.fromtimestamp(at // 1, UTC if name == "UTC" else load_zone(name) if name else None)
        second, day = now.hour * 3600 + now.minute * 60 + now.second, now.weekday()
        start, end = self.start or 0, DAY if self.end is None else self.end
        if end < start:  # it wraps, and belongs to the day on which it starts
            end += DAY
            if second < start:
                second, day = second + DAY, day - 1
        return start <= second < end and DAYS[day] in self.days

    def as_written(self) -> dict[str, object]:
        """As a policy would write it."""
        start, end = _clock(self.start or 0), _clock(DAY if self.end is None else self.end)
        return {"from": start, "to": end, **({"zone": self.zone} if self.zone else {}), "days": self.days}

    def __str__(self) -> str:
        hours = [] if self.start is None or self.end is None else [f"{_clock(self.start)}-{_clock(self.end)}"]
        days = [] if self.days == DAYS else [",".join(self.days)]
        return " ".join([*days, *hours, self.zone or "by UTC and this machine's clock"])


@cache
def load_zone(name: str) -> "ZoneInfo":
    from io import BytesIO
    from zoneinfo import ZoneInfo

    return ZoneInfo.from_file(BytesIO(read_zone(name)), name)


def _read_zone(name: str) -> bytes:
    """From where zoneinfo looks: the system's database, and then the tzdata package."""
    import zoneinfo
    from importlib.resources import files

    for folder in (*zoneinfo.TZPATH, str(files("tzdata") / "zoneinfo")):
        with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
            return file.read()
    raise FileNotFoundError(name)


read_zone: Callable[[str], bytes] = _read_zone  # a broker, which has no files, puts its own here


def _clock(second: int) -> str:
    return f"{second // 3600:02}:{second // 60 % 60:02}" + (f":{second % 60:02}" if second % 60 else "")


def _time(value: object) -> int:
    import datetime

    if isinstance(value, datetime.time):  # TOML's 02:00:00, without quotes
        value = value.isoformat()
    if not isinstance(value, str):
        raise expected("a time of day", value, _TIME_HINT)
    found = re.fullmatch(r"([0-9]{1,2}):([0-5][0-9])(?::([0-5][0-9]))?", value.strip())
    if not found or (second := int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3] or 0)) > DAY:
        raise PolicyError(f"{shown(value)} is not a time of day", _TIME_HINT)
    return second


def _zone(value: object) -> str:
    name = text(value).strip()
    if name.upper() == "UTC":
        return "UTC"
    import zoneinfo

    # The capital keeps out the database's other files: localtime, posixrules, right/ and posix/.
    if re.fullmatch(r"[A-Z][\w+-]{0,30}(/[\w+-]{1,30}){0,2}", name, re.ASCII):
        try:
            return load_zone(name).key
        except (KeyError, ValueError, OSError):
            pass
    zones = sorted(zone for zone in zoneinfo.available_timezones() if zone[0].isupper())
    if not zones:
        raise PolicyError("this machine has no time zone database", "install the Python package tzdata")
    spellings = {spelling.lower(): zone for zone in zones for spelling in (zone, zone.rpartition("/")[2])}
    # An offset gets no guess: the sign of Etc/GMT+2 is the opposite of what people mean.
    near = None if re.search("[0-9]", name) else nearest(name.replace(" ", "_"), spellings)
    hint = f"; did you mean {spellings[near]!r}?" if near else ""
    raise PolicyError(f"unknown time zone {shown(name)}{hint}", _ZONE_HINT)


def _day(word: str) -> int:
    word = word.strip()
    for number, day in enumerate(WEEK):
        if len(word) >= 3 and day.startswith(word.lower()):
            return number
    hint = "" if word.lower().startswith("week") else did_you_mean(word, (*WEEK, *DAYS))
    raise PolicyError(f"{shown(word)} is not a day{hint}", _DAYS_HINT)


def _days(value: object) -> tuple[str, ...]:
    if not (items := as_list(value)):
        raise PolicyError("the list of days is empty", "name one, or leave the key out for every day")
    chosen: set[int] = set()
    for item in items:
        if not isinstance(item, str):
            raise expected("the name of a day", item, _DAYS_HINT)
        for span in text(item).replace("\u2013", "-").split(","):
            start, dash, end = span.partition("-")
            first, last = _day(start), _day(end if dash else start)
            chosen.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return tuple(DAYS[number] for number in sorted(chosen))


def _check(during: During) -> None:
    if during.start is None or during.end is None:
        if during.start != during.end or during.days == DAYS:
            raise PolicyError(
                "needs both from and to, or some days", 'write { from = "02:00", to = "06:00" }'
            )
    elif during.start == during.end:
        remedy = 'for a whole day, write from = "00:00" and to = "24:00"'
        raise PolicyError("from and to are the same, which could mean never or always", remedy)
    elif during.start == DAY:
        raise PolicyError("from is 24:00, when the day is over", 'write from = "00:00"')


DURING = Table(During, {"from": _time, "to": _time, "zone": _zone, "days": _days}, whole=_check)
