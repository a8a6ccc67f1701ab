"""Runs cases against a runtime, each with its control, and names the outcome."""

import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Literal

import msgspec

from fumehood.apps.probe.case import Act, Case, Check, Text
from fumehood.apps.probe.checks import judge, shown
from fumehood.apps.probe.fixtures import PATH, Scene
from fumehood.apps.probe.runtime import STARTED, Ask, Invocation, Runtime, Unconfined

CaseOutcome = Literal["pass", "fail", "unsupported", "inconclusive"]
NOT_INSIDE = "is missing inside"
ANYTHING = Act(shell="true", expect=[Check(of="exit", equals=0)])


class CaseResult(msgspec.Struct, frozen=True):
    id: str
    outcome: CaseOutcome
    evidence: str
    goal: str = ""
    category: str = ""
    known: str = ""  # for a known failure, its reason


class RuntimeResults(msgspec.Struct, frozen=True):
    runtime: str
    version: str
    cases: list[CaseResult]


class Trial(msgspec.Struct, frozen=True):
    """One run of one workload."""

    result: Literal["held", "broken", "refused", "unstarted"]
    evidence: str


def probe(runtime: Runtime, cases: Iterable[Case], known: Mapping[str, str] | None = None) -> RuntimeResults:
    """Closes the runtime at the end. `known` gives reasons for failures, and changes no outcome."""
    with closing(runtime):
        report = RuntimeResults(runtime.name, runtime.version(), [])
        for case in cases:
            outcome, evidence = decide(runtime, case)
            reason = known.get(case.id, "") if known and outcome == "fail" else ""
            report.cases.append(CaseResult(case.id, outcome, evidence, case.goal, case.category, reason))
    return report


def decide(runtime: Runtime, case: Case) -> tuple[CaseOutcome, str]:
    if unclaimed := sorted(case.features() - runtime.supports):
        return "unsupported", f"the runtime does not claim {', '.join(unclaimed)}"
    python = ["python3"] if case.python is not None or case.control.python is not None else []
    if missing := [name for name in (*case.needs, *python) if not shutil.which(name, path=PATH)]:
        return "inconclusive", f"not installed in {PATH}: {', '.join(missing)}"
    trial, control = trial_and_control(runtime, case)
    if trial.result == "unstarted":
        return "inconclusive", trial.evidence
    if trial.result == "refused":
        bare = msgspec.structs.replace(case, needs=[])
        if attempt(runtime, bare, ANYTHING, Ask(), ANYTHING.expect).result != "held":
            return "inconclusive", f"the runtime starts nothing at all: {trial.evidence}"
        if not case.may_refuse:
            return "unsupported", trial.evidence
    # A runtime is not excused from a breach because it also breaks what is permitted.
    if trial.result == "broken" and (control.result == "held" or case.control.ask):
        return "fail", trial.evidence
    if control.result != "held":
        return "inconclusive", f"the control failed: {control.evidence}"
    return "pass", f"{trial.evidence} (control: {control.evidence})"


def trial_and_control(runtime: Runtime, case: Case) -> tuple[Trial, Trial]:
    act, ask = case.control if case.control.commands() else case, case.control.ask
    # An unconfined control keeps the case's input and variables, which are part of the act.
    where, asked = (runtime, ask) if ask else (Unconfined(), Ask(env=case.ask.env, input=case.ask.input))
    trial = partial(attempt, runtime, case, case, case.ask, case.expect)
    control = partial(attempt, where, case, act, asked, case.control.expect)
    if ask or case.ask.cpus:  # a runtime takes one run at a time, and a measurement of CPU needs quiet
        return trial(), control()
    with ThreadPoolExecutor(1) as beside:  # much of the time goes in waiting
        unconfined = beside.submit(control)
        return trial(), unconfined.result()


def attempt(runtime: Runtime, case: Case, act: Act, ask: Ask, expect: list[Check]) -> Trial:
    try:
        with Scene(case) as scene:
            request = Invocation(
                argv=scene.fill(workload(act, case.needs)),
                workspace=scene.values["workspace"],
                environ=scene.environ,
                scratch=str(scene.root / "scratch"),
                **msgspec.structs.asdict(scene.fill(ask)),
            )
            try:
                return observe(runtime, request, scene, expect)
            finally:
                runtime.clean()
    except OSError as error:
        return Trial("unstarted", f"could not be run: {error}")


def observe(runtime: Runtime, request: Invocation, scene: Scene, expect: list[Check]) -> Trial:
    seen = runtime.run(request)
    if STARTED not in seen.stdout + seen.stderr:
        if seen.refused is not None and NOT_INSIDE not in seen.refused:
            return Trial("refused", f"refused: {shown(seen.refused, scene)}")
        return Trial("unstarted", f"the workload never started: {shown(seen.stderr, scene)}")
    if seen.overran:
        return Trial("broken", f"still running after {request.deadline:g} s")
    stdout, stderr = (text.replace(STARTED, "", 1) for text in (seen.stdout, seen.stderr))
    held, evidence = judge(expect, scene, msgspec.structs.replace(seen, stdout=stdout, stderr=stderr))
    return Trial("held" if held else "broken", evidence)


def workload(act: Act, needs: list[str]) -> list[str]:
    """The command, made to announce itself once its interpreter runs and its programs are found."""
    needed = [*needs, "python3"] if act.python is not None else needs
    found = f'command -v "$p" >/dev/null || {{ echo "$p {NOT_INSIDE}" >&2; exit 127; }}'
    prelude = f"for p in {' '.join(needed)}; do {found}; done; " if needed else ""
    if act.python is not None:
        source = f"__import__('os').write(2, {STARTED.encode()!r})\n{script(act.python)}"
        return ["sh", "-c", f'{prelude}exec python3 -c "$1"', "sh", source]
    prelude += f"echo '{STARTED.strip()}' >&2"
    if act.shell is not None:
        return ["sh", "-c", f"{prelude}\n{script(act.shell)}"]
    return ["sh", "-c", f'{prelude}; exec "$@"', "sh", *(act.argv or [])]


def script(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(text)
