"""Rules on `columns`, given what the SQL analyser says of a statement."""

import pytest

from fumehood.model import Action
from fumehood.policy.conditions import Attributes, WhenTest
from fumehood.policy.patterns import WorkLimit
from fumehood.policy.rule_types import Condition
from fumehood.protocols.postgres.sql import analyse

pytestmark = pytest.mark.once


def matches(text, column, wide):
    ((_, where, found),) = analyse(text.encode(), ["public"])[0].actions
    attributes = Attributes(Action("postgres:select", f"db/{where}", found), (), WorkLimit())
    return WhenTest("columns", Condition(values=(column,)), wide).holds(attributes)


@pytest.mark.parametrize(
    "text",
    [
        "SELECT * FROM users",
        "SELECT u FROM users u",
        "SELECT u.to_jsonb FROM users u",
        "SELECT users.concat FROM users",
        "COPY users TO STDOUT",
    ],
)
def test_a_whole_row_meets_a_deny_rule_on_any_column_and_no_allow_rule(text):
    assert matches(text, "password", wide=True)
    assert not matches(text, "id", wide=False)


def test_other_columns_and_counts_do_not_meet_the_deny_rule():
    assert not matches("SELECT u.id, concat(name) FROM users u", "password", wide=True)
    assert not matches("SELECT count(*) FROM users", "password", wide=True)
