"""What `setup` writes in the workspace's folder, such as node_modules. The real workspace would cover it.

So the root has it at `KEPT` too, and a sandbox that starts copies in whatever its workspace lacks. That
copy is a command of the sandbox's, with its rights: `protect`, the stage and the checkpoint all apply.
An earlier copy that nobody has changed is replaced in the same way.
"""

import os
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from fumehood.api.setup.builder import Builder, reporting
from fumehood.api.setup.copies import KEPT, Copies
from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.steps import SHELL, cache
from fumehood.environment.steps.cache import Record
from fumehood.environment.steps.trees import Stack, resolved
from fumehood.errors import SetupError
from fumehood.ipc.plan import MASKS, Plan
from fumehood.model import plain
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.host import within
from fumehood.workspace.files.wording import first_few

if TYPE_CHECKING:
    from fumehood.api.handle import Handle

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
# Renamed first, so that half of a copy is never left in its place. A stage cannot rename the host's folders.
REMOVE = """set -e; PATH=/usr/bin:/bin:$PATH; is_staged=$1; shift
for path; do
  old=$path
  if [ -z "$is_staged" ]; then old="${path%/*}/.fumehood-setup"; rm -rf "$old"; mv "$path" "$old"; fi
  rm -rf "$old" 2> /dev/null || { chmod -R u+w "$old"; rm -rf "$old"; }
done"""


def kept(builder: Builder, before: Base, after: Base, workspace: str) -> Record:
    key = cache.key_of(builder.project, before.layers, after.layers, workspace)
    return builder.cached(key, "environment.setup", (), partial(keep, builder, key, before, after, workspace))


def keep(builder: Builder, key: str, before: Base, after: Base, workspace: str) -> Record:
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
        self.state, self.plan = state, plan
        self.copies = copies = Copies(state, plan.workspace, base)
        self.missing, self.own, self.changed, self.unwritable = (list[str]() for _ in range(4))
        self.replaced: dict[str, str] = {}  # with the fingerprint of each
        with self.turn(), reporting("environment.setup"):  # or half of another launch's work would be judged
            copies.load()
            for path in map(os.fsdecode, base.outputs):
                self.judge(path)
            copies.save()

    def turn(self) -> AbstractContextManager[None]:
        """Sandboxes that share the workspace take turns."""
        return cache.building(self.state, self.copies.memo, lambda: None)

    def judge(self, path: str) -> None:
        if not nofollow.look(self.plan.workspace, path):
            self.missing.append(path)
        elif (standing := self.copies.standing(path)) == "own":
            self.own.append(path)
        elif standing == "earlier" and not self.can_replace(path):
            self.unwritable.append(path)
        elif standing == "earlier":
            fingerprint = self.fingerprint(path)  # before a second reading, so that no edit falls between
            if fingerprint and self.copies.standing(path) == "earlier":
                self.replaced[path] = fingerprint
            else:
                self.changed.append(path)
        elif standing == "changed":
            self.changed.append(path)

    def can_replace(self, path: str) -> bool:
        top, whole = self.plan.workspace, f"{self.plan.workspace}/{path}"
        mounts = [mount for mount in self.plan.mounts if within(mount.target, top)]
        closed = [m.target for m in mounts if m.kind in (*MASKS, "read") and m.kind != "pin"]
        is_held = any(within(m.target, whole) for m in mounts) or any(within(whole, one) for one in closed)
        return not (is_held or self.plan.mode == "read-only" or ".git" in path.split("/"))

    def fingerprint(self, path: str) -> str:
        with suppress(OSError, RecursionError), nofollow.holder(self.plan.workspace, path) as (at, name):
            return nofollow.fingerprint(at, name)
        return ""

    def notes(self) -> tuple[str, ...]:
        """What is kept may hold the user's work, so no note advises removing it."""
        notes, missing, inside = [], first_few(self.missing), f"Set-up's is in {KEPT} inside."
        if self.own:
            notes.append(
                f"Set-up wrote {first_few(self.own)}, but the workspace's own is used, "
                f"and nothing is copied into it. {inside}"
            )
        if self.changed:
            notes.append(
                f"Stale: {first_few(self.changed)} came from an earlier set-up, and is kept because it has "
                f"been changed. Update it, or rename it and the next run copies in the new one. {inside}"
            )
        if self.unwritable:
            notes.append(
                f"Stale: {first_few(self.unwritable)} came from an earlier set-up, and this run may not "
                f"replace it. A run that may write all of it will. {inside}"
            )
        if self.replaced:
            notes.append(
                f"Replacing the unchanged copy from an earlier set-up: {first_few([*self.replaced])}."
            )
        if missing and self.plan.mode == "read-only":
            notes.append(f"Set-up wrote {missing}, which the read-only workspace lacks: see {KEPT} inside.")
        elif missing:
            notes.append(f"Copying what set-up wrote into the workspace: {missing}.")
        return tuple(map(plain, notes))

    def deliver(self, handle: "Handle") -> None:
        if not (self.missing or self.replaced) or self.plan.mode == "read-only":
            return
        is_staged = bool(self.plan.staging)
        with reporting("environment.setup"), ExitStack() as turn:
            turn.enter_context(self.turn())
            self.copies.load()
            stale = [path for path, was in self.replaced.items() if self.fingerprint(path) == was]
            for path in self.replaced.keys() - set(stale):  # another launch may have replaced it
                if self.copies.standing(path) != "current":
                    raise SetupError(plain(f"{path} changed as it was about to be replaced"), "run it again")
            lacking = [path for path in self.missing if not nofollow.look(self.plan.workspace, path)]
            for path in (*lacking, *stale):
                self.copies.record(path, is_on_host=not is_staged or path not in self.replaced)
            run_on(handle, [REMOVE, "sh", "yes" * is_staged], stale)
            self.copies.save()  # before the copy, in which the launch may be killed
            if is_staged:  # nobody shares its files
                turn.close()
            run_on(handle, [COPY_IN, "sh"], [*self.missing, *stale])


def run_on(handle: "Handle", script: list[str], paths: list[str]) -> None:
    from fumehood.api.process import wait_or_kill

    for start in range(0, len(paths), PATHS_A_COMMAND):
        argv = [*SHELL, *script, *(f"./{path}" for path in paths[start : start + PATHS_A_COMMAND])]
        result = wait_or_kill(handle.execute(argv, {"cwd": handle.workspace}, is_preparation=True))
        handle.has_run = False  # the caller's own command has not
        if result.exit_code:
            why = result.stderr.strip()[:400] or result.status
            raise SetupError(
                plain(f"cannot copy what set-up wrote into the workspace: {why}"),
                "let the sandbox write there, or have set-up write outside the workspace's folder",
            )
