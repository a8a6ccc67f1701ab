"""What hints are drawn from: the sandbox's plan, and the caller's variables."""

from collections.abc import Mapping

import msgspec

from fumehood.ipc.plan import Plan
from fumehood.policy import Policy


class HintContext(msgspec.Struct):
    """One for each sandbox."""

    plan: Plan
    policy: Policy
    state: str
    environ: Mapping[str, str]
    blind: bool = False  # hints say nothing of the host, for a client that is not trusted
    reported: set[str] = set()  # differences that a successful command's result has named already
