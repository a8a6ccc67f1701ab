"""What `explain` shows of a build. Nothing is pulled, asked or run."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from fumehood.api.setup import dockerfiles
from fumehood.api.setup.builder import Builder
from fumehood.api.setup.project import Project
from fumehood.api.starting import LaunchSpec
from fumehood.environment.base import Base
from fumehood.environment.images import records, references
from fumehood.environment.steps import cache
from fumehood.environment.steps.cache import Record
from fumehood.errors import FumehoodError
from fumehood.evidence.state import state_folder


class NotBuilt(Exception):
    pass


def not_built(*arguments: object) -> NoReturn:
    raise NotBuilt


class Finder(Builder):
    def stored(self, reference: str) -> records.Record:
        return records.current(self.state, references.parse(reference)) or not_built()

    def cached(
        self, key: str, title: str, grants: Sequence[str], make: Callable[[], Record], is_stale: bool = False
    ) -> Record:
        return cache.find(self.state, key, grants) or not_built()


def built_dockerfile(spec: LaunchSpec, top: str) -> Base | None:
    """None if a launch would have to build some of it, or be refused."""
    try:
        project = Project(state := state_folder(), top, spec.policy)
        finder = Finder(spec, state, project.top, not_built)
        return dockerfiles.build(finder, project, spec.policy.environment)
    except (NotBuilt, FumehoodError, OSError):
        return None
