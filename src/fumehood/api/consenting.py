"""Who is asked about the images and ports that a workspace's files name."""

import os
from functools import partial
from typing import TYPE_CHECKING

from fumehood.environment.consent import Consent, Question
from fumehood.evidence.state import state_folder
from fumehood.model import Action, new_id, timestamp

if TYPE_CHECKING:
    from fumehood.api.starting import LaunchSpec
    from fumehood.authority.responder import OnAsk

ACTIONS = {"image": "image:use", "port": "port:publish"}


def consent_for(spec: "LaunchSpec", project: str | None = None) -> Consent:
    """The project is the workspace, or `project` for a sandbox that has none."""
    ask = spec.on_consent
    if ask is None and callable(spec.on_ask):
        ask = partial(ask_caller, spec)
    folder = os.fsdecode(spec.workspace) if spec.workspace is not None else project or "."
    return Consent(state_folder(), folder, spec.policy, ask)


def ask_caller(spec: "LaunchSpec", question: Question) -> bool:
    """`on_ask` gets it as it gets any other question, though there is no sandbox yet."""
    from concurrent.futures import ThreadPoolExecutor

    from fumehood.authority.pending import WaitingCall
    from fumehood.authority.responder import consult

    on_ask: OnAsk | None = spec.on_ask
    assert on_ask
    action = Action(
        ACTIONS[question.kind], question.name, {"file": question.file, "project": question.project}
    )
    call = WaitingCall(
        id=new_id("ap"),
        sandbox_id="",
        action=action.name,
        resource=action.resource,
        attributes=action.attributes,
        actions=[action],
        rule=None,
        principal=spec.policy.principal,
        tainted=False,
        shown=action.attributes,
        created=timestamp(),
        expires=timestamp(spec.policy.approvals.timeout),
    )
    thread = ThreadPoolExecutor(1)  # a coroutine needs a loop of its own, and this thread may have one
    try:
        return thread.submit(consult, on_ask, call).result(spec.policy.approvals.timeout).approved
    except TimeoutError:
        return False
    finally:
        thread.shutdown(wait=False)
