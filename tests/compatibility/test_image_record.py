"""A stored image's record, version 1."""

import hashlib
from pathlib import Path

from fumehood.environment import layers
from fumehood.environment.images import ensure

NAME = "127.0.0.1:1/app:1"


def test_an_image_that_was_stored_earlier_needs_no_pull(fumehood_home):
    with layers.new(state := str(fumehood_home)) as draft:
        layers.keep(state, f"image/{NAME}", [draft.commit()])
    sample = Path(__file__).with_name("samples").joinpath("image-1.json").read_text()
    (names := fumehood_home / "images/v1/names").mkdir(parents=True)
    (names / f"{hashlib.sha256(NAME.encode()).hexdigest()}.json").write_text(
        sample.replace("f" * 15, draft.id)
    )
    base = ensure(state, NAME)
    assert (base.layers, base.env, base.workdir, base.user) == ((draft.id,), {"A": "b"}, "/app", "node")
