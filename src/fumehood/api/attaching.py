"""A `Handle` for a sandbox that another process has started."""

import os

from fumehood.api import client, finding
from fumehood.api.handle import Handle
from fumehood.api.hints.context import HintContext
from fumehood.ipc import messages


def attach(name_or_id: str, home: str | None = None) -> Handle:
    with client.opening("another connection"):
        reader, facts = finding.join(name_or_id, is_marshalled=False, home=home)
    link = client.Link(facts["supervisor"], reader.sock, is_shared=False)
    found: messages.Description = link.ask(messages.Describe(facts["id"]))[0]
    context = HintContext(found.plan, found.policy, facts["state"], os.environ)
    handle = Handle(link, facts["id"], context, found.kernel_state.copy(), name=facts["name"])
    handle.disown(is_detached=found.is_detached)
    return handle
