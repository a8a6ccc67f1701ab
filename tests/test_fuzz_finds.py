"""What `make fuzz` has found, each cut down to its cause."""

import pytest

from fumehood.errors import FumehoodError
from fumehood.probe import case


@pytest.mark.xfail(strict=True, reason="probe/case.py repeats msgspec's message as it is")
def test_an_unknown_key_of_a_case_file_is_named_without_its_control_characters():
    with pytest.raises(FumehoodError, match="unknown field") as refusal:
        case.parse(rb'{"\u001b[2J": 1}', "cases.json")
    assert refusal.value.message.isprintable()
