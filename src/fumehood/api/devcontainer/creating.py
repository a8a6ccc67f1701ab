"""Runs a devcontainer's create commands once, on the workspace itself.

Unlike a set-up step they see and change the whole workspace, so their sandbox has the run's mode, guards and
checkpoint. Its root is cached as a step's is, and so it gets none of the user's variables or other files.
"""

import hashlib
import os
import re
from contextlib import ExitStack, suppress
from urllib.parse import quote_from_bytes, unquote_to_bytes

from msgspec.structs import replace

from fumehood.api.devcontainer import traces
from fumehood.api.devcontainer.project import Project
from fumehood.api.environments import delivery
from fumehood.api.handle import Handle
from fumehood.api.setup import confinement
from fumehood.api.setup.builder import Builder, reporting
from fumehood.api.starting import start
from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.steps import cache
from fumehood.environment.steps.cache import Record
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import has_stage
from fumehood.model import plain
from fumehood.policy import Policy
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.host import within

TITLE = "the devcontainer's create commands"
MAX_SCRIPTS, MAX_SCRIPT = 32, 1 << 20


class Creation:
    def __init__(self, builder: Builder, project: Project, base: Base) -> None:
        self.builder, self.project, self.base = builder, project, base
        self.state, self.spec = builder.state, builder.spec
        self.mode = (
            "ephemeral" if project.is_ephemeral else self.spec.policy.filesystem.mode or "workspace-write"
        )
        self.continues = self.spec.continues
        self.notes: list[str] = []
        expand = project.variables.expand
        self.hooks = [
            {name: [expand(word, base.env, True) for word in argv] for name, argv in hook.commands.items()}
            for hook in project.file.create
        ]

    def done(self) -> tuple[Base, str | None]:
        """The root after the commands, and the staged run that the sandbox must continue."""
        # What ran with the workspace writable serves a read-only run too, but not the reverse.
        key = self.key("workspace-write" if self.mode == "staged" else self.mode)
        keys = [key, *([self.key("workspace-write")] if self.mode == "read-only" else [])]
        with reporting(TITLE):
            record = None if self.spec.rebuilds else next(filter(None, map(self.found, keys)), None)
        if record is None:
            waiting = f"{TITLE}: waiting for another launch to run them"
            with cache.building(self.state, key, lambda: self.builder.show(waiting)):
                record = (not self.spec.rebuilds and self.found(key)) or self.make(key)
        base = replace(
            self.base,
            layers=record.layers,
            steps=(*self.base.steps, f"sha256:{key} {TITLE}"),
            notes=(*self.base.notes, *record.notes, *self.notes),
            is_tainted=self.base.is_tainted or record.is_tainted,
        )
        return base, self.continues

    def key(self, mode: str) -> str:
        base, top = self.base, self.project.top
        place = base.workdir, base.subfolder, base.user, sorted(base.env.items())
        hide = (os.path.expanduser(entry) for entry in self.spec.policy.filesystem.hide)
        hidden = sorted(
            {one for one in hide if one[0] != "/" or within(one, top) or re.search(r"[*?\[{]", one)}
        )
        terms = self.builder.terms
        return cache.key_of(TITLE, top, base.layers, place, self.hooks, mode, hidden, terms, self.scripts())

    def scripts(self) -> list[str]:
        """The digests of the workspace's shell scripts that the commands name, so that an edit counts."""
        file, digests = self.project.file, []
        text = " ".join(word for hook in self.hooks for argv in hook.values() for word in argv)
        for name in [word for word in re.split(r"[\s;&|<>()'\"]+", text) if word.endswith(".sh")][
            :MAX_SCRIPTS
        ]:
            path = os.path.normpath(os.path.join(self.project.top, file.subfolder, name))
            top = next((top for top in (self.project.top, file.mount) if within(path, top)), None)
            with suppress(OSError), ExitStack() as stack:
                if top:
                    stack.callback(os.close, fd := nofollow.open_file(self.project.top, path[len(top) + 1 :]))
                    digests.append(hashlib.sha256(os.read(fd, MAX_SCRIPT)).hexdigest())
        return digests

    def found(self, key: str) -> Record | None:
        """A run that continues another has that one's files, which the host's workspace does not show."""
        record = cache.find(self.state, key, self.builder.grants)
        if record and not self.spec.continues and traces.missing(self.project.top, record.outputs):
            return None
        return record

    def policy(self) -> Policy:
        """A step's, but for the workspace's guards and the rules that judge its changes."""
        run = self.spec.policy
        return replace(
            self.builder.policy,
            filesystem=replace(run.filesystem, read=(), write=(), home=None),
            rules=run.rules,
            budgets=run.budgets,
            deciders=run.deciders,
        )

    def make(self, key: str) -> Record:
        from fumehood.api.setup.running import check_root
        from fumehood.environment.steps import roots
        from fumehood.workspace.staging.stage import remove_stage

        spec, state, top, policy = self.spec, self.state, self.project.top, self.policy()
        untrusted = self.builder.check_launch()  # with the run's grants, which this sandbox lacks
        before = traces.listing(top) if self.mode == "workspace-write" else {}
        own = replace(
            spec,
            policy=policy,
            labels={**(spec.labels or {}), "setup": TITLE},
            environ=confinement.step_environ(policy, spec.environ),
            name=None,
            is_detachable=False,
            base=replace(self.base, notes=()),
            keeps_root=True,
            written_by_others=untrusted,
            family=self.builder.family if self.mode != "staged" else "",
        )
        with ExitStack() as stack:
            handle = start(own, delivery)
            stack.callback(roots.discard, state, handle.id)
            try:
                denials = self.run(handle)
            except BaseException:
                self.traces_of(before)
                if self.mode == "staged" and not spec.continues:  # half of an installation, and nothing else
                    with suppress(FumehoodError, OSError):
                        remove_stage(state, handle.id)
                raise
            is_staged = self.mode == "staged" and has_stage(state, handle.id)
            self.continues = handle.id if is_staged or spec.continues else None
            left = self.traces_of(before) + (traces.staged(top, state, handle.id) if is_staged else ())
            self.notes += self.afterwards(handle, is_staged)
            with reporting(TITLE):
                is_tainted = check_root(handle)
                with layers.hold(state):
                    record = Record(
                        layers=tuple(roots.adopted(state, handle.id, self.base.layers)),
                        had_denials=bool(denials) or policy.network.mode == "disabled",  # which logs none
                        is_tainted=is_tainted,
                        notes=tuple(denials),
                        outputs=left,
                    )
                    return self.builder.save(key, record, self.builder.grants)

    def traces_of(self, before: traces.Listing) -> tuple[bytes, ...]:
        """With those of earlier attempts, since a second `npm install` finds its folder already there."""
        if self.project.is_ephemeral:
            return ()
        top, memo = self.project.top, cache.key_of(TITLE, self.project.top)
        earlier = [unquote_to_bytes(word) for word in cache.recall(self.state, memo).split()]
        found = traces.made_since(top, before, [one for one in earlier if not traces.missing(top, [one])])
        cache.remember(self.state, memo, " ".join(map(quote_from_bytes, found)))
        return found

    def run(self, handle: Handle) -> list[str]:
        """Runs the commands, and closes the sandbox. Gives a note for each denial."""
        from concurrent.futures import ThreadPoolExecutor, as_completed

        from fumehood.api.setup.running import run_step

        denials = []
        # The handle closes first, which ends the other commands of an object when one has failed.
        with ThreadPoolExecutor(max(map(len, self.hooks))) as threads, handle:
            for hook in self.hooks:
                names = {
                    threads.submit(run_step, handle, argv, name, self.spec.on_progress): name
                    for name, argv in hook.items()
                }
                for future in as_completed(names):
                    try:
                        denials += [plain(f"{names[future]}: {note}") for note in future.result()]
                    except FumehoodError as error:
                        raise step_failed(error, names[future], handle) from None
            ended = handle.close_after(handle.execute(":", {}, last=True).wait())  # it names the held changes
        self.notes += [warning for warning in ended.warnings if warning not in handle.plan.notes]
        return denials

    def afterwards(self, handle: Handle, is_staged: bool) -> list[str]:
        from fumehood.workspace.checkpoint.record import load

        if is_staged:
            return ["The create commands' changes are staged with this run's. They run again until applied."]
        with suppress(FumehoodError, OSError):
            if (record := load(self.state, handle.id)) and record.changed:
                how = f"see `fumehood diff {handle.id}`, or `fumehood undo {handle.id}`"
                return [f"The create commands changed the workspace: {how}."]
        return []


def step_failed(error: FumehoodError, name: str, handle: Handle) -> SetupError:
    plan, advice = handle.plan, [plain(f"correct it, or do without it: --devcontainer-ignore {name}")]
    if plan.network == "disabled":
        advice.append('it had no network, which --allow HOST or a preset such as "preset:npm" gives')
    if plan.mode in ("read-only", "ephemeral"):
        advice.append(f"it could not {'write' if plan.mode == 'read-only' else 'see'} the project's files")
    elif plan.continues:
        advice.append(f"the earlier run's changes are now those of {handle.id}, so continue that")
    elif plan.mode == "workspace-write" and handle.policy.wants_checkpoint:
        advice.append(f"`fumehood undo {handle.id}` takes back what it changed")
    advice.append(f"its log is `fumehood audit {handle.id}`")
    return SetupError(f"{plain(name)}: {error.message}", "; ".join(advice))
