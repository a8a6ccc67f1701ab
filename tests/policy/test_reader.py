import msgspec
import pytest

from fumehood.errors import PolicyError
from fumehood.policy.reader import ListOf, MapOf, Reader, Table, boolean, text


class Entry(msgspec.Struct, frozen=True):
    name: str
    quiet: bool = False


class Root(msgspec.Struct, frozen=True):
    listed: tuple[Entry, ...] = ()
    named: dict[str, Entry] = {}


ENTRY = Table(Entry, {"name": text, "quiet": boolean})
ROOT = Table(Root, {"listed": ListOf(ENTRY), "named": MapOf(text, ENTRY)})


def read(data, earlier=None):
    return Reader(ROOT, lambda key: "").read(data, earlier)


def test_lists_of_tables_add_up_and_maps_of_tables_merge_by_name():
    first = read({"listed": [{"name": "a"}], "named": {"x": {"name": "b"}}})
    both = read({"listed": [{"name": "c"}], "named": {"x": {"quiet": True}}}, first)
    assert both == Root((Entry("a"), Entry("c")), {"x": Entry("b", quiet=True)})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"listed": [{"name": "a"}, {}]}, "listed[1]: name is missing"),
        ({"listed": {"name": "a"}}, "listed: expected a list, found a table"),
        ({"named": {"x y": {"quite": 1}}}, "named.'x y'.quite: unknown key; did you mean 'quiet'?"),
    ],
)
def test_errors_in_nested_tables_name_the_whole_key(data, message):
    with pytest.raises(PolicyError) as caught:
        read(data)
    assert caught.value.message == message
