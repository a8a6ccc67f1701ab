"""A repeated launch in a large repository, against one in an empty folder."""

from functools import partial

from bench.checkpoint import repository
from bench.harness import Comparison, burst
from bench.launch import launch


def comparisons(folder):
    (empty := folder / "empty").mkdir()
    repository(project := folder / "project")
    (project / ".env").write_text("TOKEN=fake-secret\n")
    (project / ".envrc").write_text("layout python\n")
    contenders = {
        "fumehood": partial(burst, partial(launch, str(project))),
        "an empty folder": partial(burst, partial(launch, str(empty))),
    }
    title = "A fresh sandbox in a repository of 20,000 files"
    yield Comparison(title, contenders, {"an empty folder": 1.5}, rounds=40, unit="ms")
