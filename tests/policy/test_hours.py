import random
import tomllib
from contextlib import suppress
from datetime import datetime

import pytest

from fumehood.authority.wording import decision_for
from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook

NIGHT = 'from = "02:00", to = "06:00", zone = "Europe/Berlin"'
FRIDAY = 'from = "22:00", to = "06:00", days = "fri"'  # 4 January 2030 is one
REPEATED = 'from = "02:00", to = "02:30", zone = "Europe/Berlin"'


def load(during):
    return Policy.from_dict(
        tomllib.loads(f'rules=[{{effect="allow",action="tool:call",during={{{during}}}}}]')
    )


@pytest.mark.parametrize(
    ("during", "inside", "outside"),
    [
        (NIGHT, "01-04T01:00 01-04T04:59:59.9 07-04T00:00", "01-04T00:59:59.9 01-04T05:00 07-04T04:00"),
        (NIGHT, "03-31T01:00 03-31T03:59", "03-31T00:59 03-31T04:00"),  # the clocks go forward
        (NIGHT, "10-27T00:00 10-27T01:00 10-27T04:59", "10-26T23:59 10-27T05:00"),  # and back
        (REPEATED, "10-27T00:15 10-27T01:15", "10-27T00:45 03-31T00:59 03-31T01:00 03-31T01:15"),
        (FRIDAY, "01-04T22:00 01-05T00:00 01-05T05:59", "01-04T05:00 01-05T06:00 01-05T22:00"),
        (FRIDAY.replace("fri", "SUNDAY"), "01-07T05:00", "01-06T05:00"),
        ('from = "22:00", to = "24:00"', "01-04T23:59:59", "01-05T00:00"),
        ('from = "22:00", to = "0:00"', "01-04T23:59:59", "01-05T00:00"),
        ('from = 02:00:00, to = "6:00"', "01-04T02:00", "01-04T01:59 01-04T06:00"),
        ('days = ["Sat-Mon", "wed"]', "01-05T00:00 01-07T23:59 01-09T12:00", "01-04T23:59 01-08T00:00"),
        ('days = "sat, sun", zone = "Asia/Tokyo"', "01-04T15:00", "01-04T14:59 01-06T15:00"),
    ],
)
def test_a_rule_holds_only_in_its_hours(during, inside, outside):
    rules = Rulebook(load(during).rules)
    for times, effect in ((inside, "allow"), (outside, "deny")):
        for time in times.split():
            at = datetime.fromisoformat(f"2030-{time}Z").timestamp()
            assert rules.decide(Action("tool:call", "a"), at=at).effect == effect, time


@pytest.mark.parametrize(
    ("during", "words"),
    [
        ("", "needs both"),
        ('from = "02:00", days = "mon"', "needs both"),
        ('from = "2:00", to = 02:00:00', "the same"),
        ('from = "24:00", to = "02:00"', "day is over"),
        ('from = "2pm"', "not a time"),
        ('to = "24:01"', "not a time"),
        ("from = 2", "expected a time"),
        ('zone = "Europe/Berln"', "did you mean 'Europe/Berlin'"),
        ('zone = "new york"', "did you mean 'America/New_York'"),
        *(
            (f'zone = "{zone}"', "unknown time zone")
            for zone in ("localtime", "../UTC", "Europe", "UTC+2", "")
        ),
        ('days = "wensday"', "did you mean 'wednesday'"),
        ('days = "mon-"', "not a day"),
        ("days = [1]", "name of a day"),
        ("days = []", "empty"),
    ],
)
def test_wrong_hours_are_refused(during, words):
    with pytest.raises(PolicyError, match=words) as caught:
        load(during)
    assert caught.value.message.startswith("rules[0].during")
    assert caught.value.remedy


def test_any_hours_are_refused_or_read_back_the_same():
    pick, loaded = random.Random(4), 0
    pieces = ["0", "2", "24", "00", "59", "60", "-1", "\u0662", ""]
    for _ in range(500):
        start, end = (":".join(pick.choices(pieces, k=2)) for _ in "ab")
        days = "-".join(pick.choices(["mon", "Fri", "x"], k=pick.choice([1, 2])))
        with suppress(PolicyError):
            rule = {"effect": "deny", "action": "tool:*", "during": {"from": start, "to": end, "days": days}}
            policy = Policy.from_dict({"rules": [rule]})
            assert (
                Policy.from_dict({"rules": [rule | {"during": policy.rules[0].during.as_written()}]})
                == policy
            )
            loaded += 1
    assert loaded


def test_a_denial_by_the_clock_says_when():
    policy = Policy.from_dict(
        tomllib.loads(f'rules=[{{effect="deny",action="tool:call",during={{{NIGHT}}}}}]')
    )
    action, at = Action("tool:call", "deploy"), datetime.fromisoformat("2030-01-04T02:00Z").timestamp()
    reason = decision_for(action, Rulebook(policy.rules).decide(action, at=at)).reason
    assert reason == "a rule denies tool:call deploy during 02:00-06:00 Europe/Berlin"
