import os
import random
import shutil
from contextlib import suppress

import pytest

from fumehood.workspace.files import name_search


@pytest.mark.parametrize("way", ["watched", "unwatched", "stored"])
def test_a_look_finds_what_a_walk_does_after_any_change(workspace, fumehood_home, monkeypatch, way):
    monkeypatch.setattr(name_search, "LARGE", 0)
    monkeypatch.setattr(name_search, "LOCAL", name_search.LOCAL if way == "watched" else ())
    chance = random.Random(1)
    for _ in range(300):
        for _ in range(chance.randrange(4)):
            one, other = (
                workspace.joinpath(*chance.choices("abx", k=chance.randrange(1, 4))) for _ in range(2)
            )
            with suppress(OSError):
                chance.choice(
                    [os.makedirs, os.makedirs, os.mknod, shutil.rmtree, lambda p, to=other: p.rename(to)]
                )(one)
        if way == "stored":
            name_search._searches.clear()
        found = name_search.find(str(workspace), name_search.NameQuery("x"), str(fumehood_home))
        assert list(found.paths) == sorted(map(str, workspace.rglob("x")))


def test_lost_events_are_made_up_for(workspace, fumehood_home):
    for number in range(name_search.LARGE + 1):
        (workspace / f"d{number}").mkdir()
    for _ in range(3):
        assert name_search.find(str(workspace), name_search.NameQuery("x"), str(fumehood_home)).paths == ()
    for number in range(17_000):
        os.mknod(workspace / f"d0/{number}")
    os.mknod(workspace / "d1/x")
    assert name_search.find(str(workspace), name_search.NameQuery("x"), str(fumehood_home)).paths == (
        f"{workspace}/d1/x",
    )
