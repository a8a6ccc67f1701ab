"""Runs a step's command in a sandbox of its own, and makes a layer of what it leaves."""

import os
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from fumehood.api.handle import Handle
from fumehood.api.setup import confinement
from fumehood.api.starting import LaunchSpec, OnProgress, start
from fumehood.authority.pending import WaitingCall
from fumehood.authority.responder import QuestionWatcher
from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.steps import roots
from fumehood.environment.steps.cache import Record
from fumehood.environment.steps.kinds import Run
from fumehood.environment.steps.trees import Stack, resolved
from fumehood.environment.trees import OPAQUE
from fumehood.errors import DeniedError, FumehoodError, SetupError
from fumehood.evidence.state import root_path
from fumehood.model import Denial, Result, format_duration, plain

if TYPE_CHECKING:
    from fumehood.api.setup.builder import Builder, Files

MAX_OUTPUT = 8192  # bytes from the end, for the error of a step that fails
MAX_LINES = 40
MAX_DENIALS = 5
REDRAW_SECONDS = 0.1
STAND_IN = re.compile(rb"(?:fumehood)[0-9a-f]{32}|(?:FUMEHOOD)[A-Z2-7]{12}")
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def make_run(
    builder: "Builder", base: Base, step: Run, mounts: list["Files"], save: Callable[[Record], Record]
) -> Record:
    state, spec = builder.state, builder.spec
    policy = confinement.offline(builder.policy) if step.is_offline else builder.policy
    with ExitStack() as stack:
        below, ids, mounted = stack.enter_context(builder.stack(base.layers)), base.layers, list[str]()
        if mounts:
            draft = stack.enter_context(layers.new(state))
            mounted = mount(builder, draft, below, mounts)
            ids += (draft.commit(sync=False),)
        sources = [files.source for files in mounts if isinstance(files.source, Base)]
        is_tainted = any(one.is_tainted for one in (base, *sources))
        own = LaunchSpec(
            policy,
            labels={**(spec.labels or {}), "setup": plain(step.title[:200])},
            events=spec.events,
            on_ask=spec.on_ask,
            environ=confinement.step_environ(policy, spec.environ),
            has_blind_hints=spec.has_blind_hints,
            base=Base(ids, base.reference, base.digest, step.env, user=step.user, is_tainted=is_tainted),
            keeps_root=True,
            workspace_at=step.workdir,
            family=builder.family,
            written_by_others=builder.check_launch(),
        )
        handle = start(own)
        stack.callback(roots.discard, state, handle.id)
        try:
            notes = run_step(handle, step.argv, step.title, spec.on_progress)
        finally:
            handle.close(at_once=True)  # ends what it left running
        upper = root_path(state, handle.id)
        for path in mounted:
            roots.remove(upper, path)
        is_tainted |= check_root(handle)
        with layers.hold(state):
            stacked = tuple(roots.adopted(state, handle.id, base.layers))
            return save(
                Record(layers=stacked, had_denials=bool(notes), is_tainted=is_tainted, notes=tuple(notes))
            )


def check_root(handle: Handle) -> bool:
    """Makes a closed sandbox's root fit to be a layer, or refuses it. Gives whether it is tainted."""
    policy, upper = handle.policy, root_path(handle.state, handle.id)
    has_stand_ins = any(one.expose or one.fixed_variables for one in policy.services.values())
    for file in roots.opened_up(upper):
        if has_stand_ins and roots.holds(file, STAND_IN):
            raise DeniedError(
                plain(f"it wrote a service's stand-in to {file.removeprefix(upper)}, so it is not cached"),
                "a stand-in works in one sandbox only: remove the file in the same step",
            )
    may_taint = any(service.untrusted for service in policy.services.values())
    return may_taint and any(event["type"] == "taint" for event in handle.events())


def mount(builder: "Builder", draft: layers.Draft, below: Stack, mounts: list["Files"]) -> list[str]:
    """Fills a layer that only this step has. Gives the paths, whose changes are not kept either."""
    builder.write(draft, below, *mounts, are_mounts=True)
    merged = Stack([*below.folders, draft.path])
    paths = [resolved(merged, files.step.target) for files in mounts]
    for path in filter(None, paths):
        if (found := Stack([draft.path]).look(path)) and found.is_folder:
            os.setxattr(f"{draft.path}/{path}", OPAQUE, b"y", follow_symlinks=False)
    return list(filter(None, paths))


def run_step(
    handle: Handle,
    argv: Sequence[str],
    title: str,
    on_progress: OnProgress | None,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
) -> list[str]:
    """Gives a note for each denial. If the command fails, the error has the end of its output."""
    progress = StepProgress(title, on_progress)
    with ExitStack() as stack:
        if on_progress and handle.policy.network.mode == "proxy":
            stack.callback(QuestionWatcher(handle.state, handle.id, progress.question).close)
        progress.show(cut(plain(title), 200), True)
        process = handle.execute(list(argv), {"env": env, "cwd": cwd}, merge_stderr=True, report_denials=True)
        try:
            while (event := process.next_event(REDRAW_SECONDS) or ("idle",))[0] != "finished":
                if event[0] == "output":
                    progress.output = (progress.output + event[2])[-MAX_OUTPUT:]
                elif event[0] == "denied":
                    progress.denial(event[1])
                progress.running()
        except BaseException:  # such as Ctrl-C
            with suppress(FumehoodError):
                process.kill()
            progress.show(f"{progress.title}: interrupted, so it is not cached", True)
            raise
    result = process.wait()
    notes = list(dict.fromkeys(map(described, result.denials)))[:MAX_DENIALS]
    progress.ended(result)
    if result.exit_code or result.status != "exited" or result.error:
        lines = [*(f"    {line}" for line in progress.lines()), *notes, *map(plain, result.warnings)]
        for line in lines if on_progress else ():  # whoever shows progress shows an error on one line
            progress.show(line, True)
        details = (
            [f"; its last line: {line}" for line in progress.lines()[-1:]]
            if on_progress
            else [f"\n{line}" for line in lines]
        )
        raise failure(result, "".join(details))
    return notes


class StepProgress:
    def __init__(self, title: str, on_progress: OnProgress | None) -> None:
        self.width = shutil.get_terminal_size().columns - len("fumehood: ") - 1  # a longer line would scroll
        self.title = cut(plain(title), max(self.width // 2, 40))
        self.show = on_progress or (lambda text, is_done: None)
        self.output, self.due, self.denials = b"", time.monotonic() + REDRAW_SECONDS, 0

    def lines(self) -> list[str]:
        text = ESCAPE.sub("", self.output.decode(errors="replace"))
        return [plain(line.rstrip().expandtabs()) for line in text.splitlines() if line.strip()][-MAX_LINES:]

    def running(self) -> None:
        if self.output and (now := time.monotonic()) >= self.due:
            self.due = now + REDRAW_SECONDS
            self.show(cut(": ".join([self.title, *self.lines()[-1:]]), self.width), False)

    def denial(self, denial: Denial) -> None:
        self.denials += 1
        if self.denials <= MAX_DENIALS:
            self.show(f"{self.title}: {plain(denial.headline(f'{denial.action} {denial.resource}'))}", True)

    def question(self, call: WaitingCall) -> None:
        how = f"in another terminal, run `fumehood approve {call.id}` or `fumehood deny {call.id}`"
        self.show(
            f"{self.title}: waiting for approval: {cut(plain(f'{call.action} {call.resource}'), 200)}; {how}",
            True,
        )

    def ended(self, result: Result) -> None:
        outcome = "failed after" if result.exit_code else "done in"
        self.show(f"{self.title}: {outcome} {format_duration(round(result.elapsed_s, 2))}", True)


def cut(text: str, width: int) -> str:
    return text if len(text) <= max(width, 20) else text[: max(width, 20) - 3] + "..."


def described(denial: Denial) -> str:
    """The step's sandbox has ended, so it cannot be widened."""
    remedy = re.sub(r"run `fumehood allow \S+ (\S+)`", r"add --allow \1", denial.remedy)
    headline = denial.headline(f"{denial.action} {denial.resource}")
    return plain(f"{headline}: {denial.reason}; remedy: {' '.join(remedy.split())}")


def failure(result: Result, details: str) -> SetupError:
    hit = [name for name, limit in result.limits.items() if limit.hit and name not in ("cpus", "output")]
    if hit:
        what, remedy = f"it reached the limit on {hit[0]}", f"raise limits.{hit[0]} for one run, to build it"
    else:
        what = result.error if result.error and not result.exit_code else f"it exited with {result.exit_code}"
        remedy = "correct the step; it sees only the files and variables that set-up gives it"
    return SetupError(what + details, f"{remedy}. Its log: `fumehood audit {result.sandbox_id}`")
