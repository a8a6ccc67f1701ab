import pytest

from examples import Reader
from fumehood import Store


@pytest.mark.once
def test_the_examples_run(workspace):
    Reader(workspace).follow("docs/security.md")
    assert Store().attest(Store().list()[0]["id"])
