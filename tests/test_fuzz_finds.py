"""What `make fuzz` has found, each cut down to its cause."""

import pytest

from fumehood.apps.probe import case
from fumehood.errors import FumehoodError, PolicyError
from fumehood.policy import Policy


def test_an_unknown_key_of_a_case_file_is_named_without_its_control_characters():
    with pytest.raises(FumehoodError, match="unknown field") as refusal:
        case.parse(rb'{"\u001b[2J": 1}', "cases.json")
    assert refusal.value.message.isprintable()


@pytest.mark.parametrize("key", ["", " "])
def test_a_blank_key_beside_a_long_run_of_spaces_is_refused(tmp_path, key):
    """Looking for the key's line took quadratic time: at this size, hours."""
    path = tmp_path / "policy.json"
    path.write_text(f'{{"version": {" " * 900_000}1,\n"env": {{"set": {{"{key}": "a"}}}}}}')
    with pytest.raises(PolicyError, match=r"env\.set"):
        Policy.load(path)
