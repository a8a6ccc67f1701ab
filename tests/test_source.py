"""Habits of the source that no single module's tests would catch."""

import re
from pathlib import Path

import fumehood


def test_every_possessive_group_ends_in_a_failing_branch():
    """Before Python 3.11.5, such a group keeps what its last, failed turn consumed. `|(?!)` prevents that."""
    unguarded = re.compile(r"(?<!\|\(\?!\))\)[*+?]\+")
    assert unguarded.search("(?:ab)*+") and not unguarded.search("(?:ab|(?!))*+")
    files = Path(fumehood.__file__).parent.rglob("*.py")
    assert [path.name for path in files if unguarded.search(path.read_text())] == []
