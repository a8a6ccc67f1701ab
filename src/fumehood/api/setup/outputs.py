"""What `setup` writes in the workspace's folder, such as node_modules. The real workspace would cover it.

So the root has it at `KEPT` too, and a sandbox that starts copies in whatever its workspace lacks. That
copy is a command of the sandbox's, with its rights: `protect`, the stage and the checkpoint all apply.
"""

import os
import posixpath
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.steps import SHELL, cache
from fumehood.environment.steps.cache import Record
from fumehood.environment.steps.trees import Stack, resolved
from fumehood.errors import SetupError
from fumehood.ipc.plan import Plan
from fumehood.model import plain
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.wording import first_few

if TYPE_CHECKING:
    from fumehood.api.handle import Handle
    from fumehood.api.setup.builder import Builder

KEPT = "/var/lib/fumehood/setup"
PATHS_A_COMMAND = 200
# Each is renamed into place, so that a copy that was cut short is never taken for a whole one.
# A copy takes time, in which the user may make the same path.
COPY_IN = f"""set -e; PATH=/usr/bin:/bin:$PATH
exists() {{ [ -e "$1" ] || [ -L "$1" ]; }}
for path; do
  if exists "$path"; then continue; fi
  part="${{path%/*}}/.fumehood-setup"
  mkdir -p "${{path%/*}}"; rm -rf "$part"
  cp -a "{KEPT}/$path" "$part" || {{ rm -rf "$part"; exit 1; }}
  if exists "$path"; then rm -rf "$part"; else mv "$part" "$path"; fi
done"""


def kept(builder: "Builder", before: Base, after: Base, workspace: str) -> Record:
    key = cache.key_of(builder.project, before.layers, after.layers, workspace)
    return builder.cached(key, "environment.setup", (), partial(keep, builder, key, before, after, workspace))


def keep(builder: "Builder", key: str, before: Base, after: Base, workspace: str) -> Record:
    from fumehood.environment.steps.copying import LayerWriter

    state = builder.state
    with builder.stack(before.layers) as old, builder.stack(after.layers) as new, layers.new(state) as draft:
        top = resolved(new, workspace)
        written = list(differences(old, new, top)) if (found := new.look(top)) and found.is_folder else []
        if not written:
            return builder.save(key, Record(layers=after.layers))
        writer = LayerWriter(state, draft.path, new)
        target, todo = writer.folder(resolved(writer, KEPT)), [top]
        while todo:  # with the inputs, so that the links among them all work
            for name, child in new.children(folder := todo.pop()):
                place = target + (path := posixpath.join(folder, name))[len(top) :]
                if child.is_folder:
                    os.chmod(f"{draft.path}/{writer.folder(place)}", child.status.st_mode & 0o777 | 0o700)
                    todo.append(path)
                elif child.is_file or child.link:
                    os.link(new.places(path)[0], writer.vacated(place), follow_symlinks=False)
        layer = draft.commit()
        with layers.hold(state):
            stack = tuple(layers.shorten(state, [*after.layers, layer], sync=True))
            paths = tuple(os.fsencode(path[len(top) + 1 :]) for path in written)
            return builder.save(key, Record(layers=stack, outputs=paths))


def differences(old: Stack, new: Stack, folder: str) -> Iterator[str]:
    """The topmost paths that are new or changed. Merging layers keeps a file's inode."""
    for name, found in new.children(folder):
        was = old.look(path := posixpath.join(folder, name))
        if was and was.is_folder and found.is_folder:
            inner = differences(old, new, path)
            yield from [path] if name == ".git" and any(inner) else inner  # two repositories do not merge
        elif found.link is not None:
            yield from [path] if not was or was.link != found.link else []
        elif (found.is_file or found.is_folder) and not (was and os.path.samestat(was.status, found.status)):
            yield path


class Delivery:
    """Decided from the plan, so that the user can be told with the launch's other notes."""

    def __init__(self, state: str, plan: Plan, base: Base) -> None:
        self.state, self.plan, self.stamp = state, plan, cache.key_of(base.layers)
        self.memo = cache.key_of("outputs", plan.workspace)
        self.paths = paths = list(map(os.fsdecode, base.outputs))
        there = {path for path in paths if nofollow.look(plan.workspace, path)}
        given = cache.recall(state, self.memo).split()
        self.missing = [path for path in paths if path not in there]
        self.covered = [path for path in paths if path in there and self.mark(path) not in given]

    def mark(self, path: str) -> str:
        return cache.key_of(self.stamp, path)

    def notes(self) -> tuple[str, ...]:
        notes, missing = [], first_few(self.missing)
        if self.covered:  # it may be the user's `src` or `.git`, so never advise removing it
            notes.append(
                f"Set-up wrote {first_few(self.covered)}, but the workspace's own is used: "
                f"only what it lacks is copied in. Set-up's is in {KEPT} inside."
            )
        if missing and self.plan.mode == "read-only":
            notes.append(f"Set-up wrote {missing}, which the read-only workspace lacks: see {KEPT} inside.")
        elif missing:
            notes.append(f"Copying what set-up wrote into the workspace: {missing}.")
        return tuple(map(plain, notes))

    def deliver(self, handle: "Handle") -> None:
        if not self.missing or self.plan.mode == "read-only":
            return
        # Sandboxes that share the workspace take turns.
        with cache.building(self.state, self.memo if not self.plan.staging else handle.id, lambda: None):
            for start in range(0, len(self.missing), PATHS_A_COMMAND):
                paths = [f"./{path}" for path in self.missing[start : start + PATHS_A_COMMAND]]
                copy_in(handle, [*SHELL, COPY_IN, "sh", *paths])
        if not self.plan.staging:
            current = [path for path in self.paths if path not in self.covered]
            cache.remember(self.state, self.memo, " ".join(map(self.mark, current)))


def copy_in(handle: "Handle", argv: list[str]) -> None:
    from fumehood.api.process import wait_or_kill

    result = wait_or_kill(handle.execute(argv, {"cwd": handle.workspace}, is_preparation=True))
    handle.has_run = False  # the caller's own command has not
    if result.exit_code:
        why = result.stderr.strip()[:400] or result.status
        raise SetupError(
            plain(f"cannot copy what set-up wrote into the workspace: {why}"),
            "let the sandbox write there, or have set-up write outside the workspace's folder",
        )
