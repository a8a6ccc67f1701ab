"""The `file:` actions of staged changes: for each path, and each other name that a symlink gives it."""

import os
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping

from fumehood.errors import FumehoodError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.file_rules import FilePattern
from fumehood.policy.patterns import resource_pattern
from fumehood.policy.rule_types import covers
from fumehood.workspace.files.host import within
from fumehood.workspace.files.tree import ancestors
from fumehood.workspace.staging.changes import Change

MAX_PATHS = 200_000  # folders searched for symlinks, and paths reached through the changed ones
WRITE, DELETE = "file:write", "file:delete"
Route = Callable[[str, bool], tuple[str, list[str]]]  # as `Review.route`


def named_resources(policy: Policy) -> set[str]:
    """The patterns by which deny and ask rules, budgets and deciders pick out files."""
    scopes = [(rule.action, rule.resource) for rule in policy.rules if rule.effect != "allow"]
    scopes += [(budget.action, budget.resource) for budget in policy.budgets]
    scopes += [(decider.action, decider.resource) for decider in policy.deciders]
    return {
        resource
        for actions, resources in scopes
        if any(covers(action, verb) for action in actions for verb in (WRITE, DELETE))
        for resource in resources or ()
        if resource.strip("*/")  # what covers every name gains nothing from another
    }


class FileActions:
    """`changes` are by absolute path."""

    def __init__(self, policy: Policy, top: str, changes: Mapping[str, Change], route: Route) -> None:
        self.top, self.changes, self.route = top, changes, route
        sources = sorted(named_resources(policy))
        self.patterns = [FilePattern(source) for source in sources]
        self.plain = [resource_pattern(source, wide=True) for source in sources]
        self.is_decided_by_pattern = not policy.deciders  # a decider may tell any two names apart
        self.written = sorted(path for path, change in changes.items() if change.new)
        self.covered: dict[Hashable, list[str]] = {}
        self.looked_at = 0

    def of(self, paths: Container[str]) -> list[Action]:
        """For the changes at these paths, which start at the workspace."""
        found: dict[tuple[str, str], None] = {}
        links = self._links_by_target() if self.patterns else {}
        for path, change in self.changes.items():
            if change.path not in paths:
                continue
            old, new = change.old, change.new
            verbs = [DELETE] * bool(old and (not new or old.kind != new.kind)) + [WRITE] * bool(new)
            aliases = [
                link + path[len(target) :]
                for target in (path, *ancestors(path))
                for link in links.get(target, ())
            ]
            names = [change.path, *self._further(change.path, aliases)]
            found |= dict.fromkeys((verb, name) for verb in verbs for name in names)
            for verb, entry in ((DELETE, old), (WRITE, new)):
                if self.patterns and entry and entry.kind == "link":
                    found |= dict.fromkeys((verb, name) for name in self._through(change.path, verb == WRITE))
        return [Action(*key) for key in found]

    def _through(self, link: str, staged: bool) -> list[str]:
        """The names that a changed symlink makes or removes, and that a pattern covers besides it."""
        own, states = self._covering(link), self._states(link)
        # What a rule names beneath a symlink may appear there later, so that counts as well.
        later = self._further(link, [name for one in self.patterns for name in one.examples_beneath(link)])
        if not any(state for n, state in enumerate(states) if n not in own):
            return later
        real, _ = self.route(f"{self.top}/{link}", staged)
        # Package managers link to one folder from many places. It is listed once for all that are alike.
        if (key := (real, staged, states, frozenset(own))) in self.covered:
            self._count(f"the symlink {link}", len(self.covered[key]))
        else:
            names = self._further(link, [f"{link}/{name}" for name in self._beneath(link, real, staged)])
            self.covered[key] = [name[len(link) :] for name in names]
        return [link + rest for rest in self.covered[key]] + later

    def _states(self, folder: str) -> tuple[Hashable, ...]:
        return tuple(one.state(folder) for one in self.patterns)

    def _further(self, path: str, names: list[str]) -> list[str]:
        """The names that some pattern covers which does not cover the path itself."""
        own = self._covering(path) if names else set()
        return [name for name in names if self._covering(name) - own]

    def _covering(self, path: str) -> set[int]:
        pairs = enumerate(zip(self.patterns, self.plain, strict=True))
        return {n for n, (one, plain) in pairs if one.matches(path) or plain.matches(path.casefold())}

    def _links_by_target(self) -> dict[str, list[str]]:
        """A symlink at a name that a pattern reaches gives its target, now or once applied, that name."""
        found: dict[str, list[str]] = {}
        # A folder's name, where it really is, and the targets of the links that led there.
        todo: deque[tuple[str, str, tuple[str, ...]]] = deque([("", self.top, ())])
        followed: set[Hashable] = set()
        while todo:
            above, real, through = todo.popleft()  # the shortest names first
            self._count(f"the search for symlinks in {above or self.top}")
            for name, is_link in self._folders_and_links(real):
                path, place = f"{above}/{name}".lstrip("/"), f"{real}/{name}"
                if not is_link:
                    # Behind a link, only what its name adds: the rest is found by its own name.
                    if any(one.depends_on(path) if through else one.may_hold(path) for one in self.patterns):
                        todo.append((path, place, through))
                elif any(one.depends_on(path) for one in self.patterns):
                    for target in {self.route(place, staged)[0] for staged in (False, True)}:
                        if within(target, self.top) and self._is_new_way(path, target, through, followed):
                            found.setdefault(target, []).append(path)
                            todo.append((path, target, (*through, target)))
        return found

    def _is_new_way(self, link: str, target: str, through: tuple[str, ...], followed: set[Hashable]) -> bool:
        """Linked packages give a folder countless names. One of those that rules treat alike is enough."""
        states = self._states(link)
        if not self.is_decided_by_pattern or ("at", link) in states:
            return target not in through
        if (target, states) in followed:
            return False
        followed.add((target, states))
        return True

    def _folders_and_links(self, folder: str) -> list[tuple[str, bool]]:
        try:
            with os.scandir(folder) as listing:
                return [(e.name, e.is_symlink()) for e in listing if e.is_symlink() or e.is_dir()]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []

    def _beneath(self, link: str, real: str, staged: bool) -> Iterator[str]:
        """The names under a symlink to a folder of the workspace. Nothing outside it is listed."""
        if not within(real, self.top):
            return
        for above, folders, files in os.walk(real) if os.path.realpath(real) == real else ():
            for name in (*folders, *files):
                self._count(f"the symlink {link}")
                yield f"{above}/{name}"[len(real) + 1 :]
        there = self.changes.get(real)
        if staged and not (there and there.new and there.new.kind != "dir"):
            first, end = (bisect_left(self.written, real + after) for after in "/0")  # "0" follows "/"
            for path in self.written[first:end]:
                self._count(f"the symlink {link}")
                yield path[len(real) + 1 :]

    def _count(self, what: str, paths: int = 1) -> None:
        self.looked_at += paths
        if self.looked_at > MAX_PATHS + 2 * len(self.changes):
            raise FumehoodError(
                f"the file rules cannot be checked: {what} leads past {MAX_PATHS} paths",
                'run again with rules that start at a folder, such as "infra/**", or without those symlinks',
            )
