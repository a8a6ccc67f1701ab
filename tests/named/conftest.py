import pytest

from fumehood import Sandbox, Store


@pytest.fixture(autouse=True)
def _nothing_outlives_the_test(fumehood_home):
    """A started sandbox is no descendant of the test, so the check for leaks would miss it."""
    yield
    store = Store(fumehood_home)
    for row in store.list():
        store.cancel(row["id"])


@pytest.fixture
def dev(workspace):
    """A running sandbox with the name dev."""
    with Sandbox(workspace=workspace, name="dev") as box:
        yield box
