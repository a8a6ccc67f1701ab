"""Who is asked about the images and ports that a workspace's files name."""

import os
from typing import TYPE_CHECKING

from fumehood.environment.consent import Consent
from fumehood.evidence.state import state_folder

if TYPE_CHECKING:
    from fumehood.api.starting import LaunchSpec


def consent_for(spec: "LaunchSpec", project: str | None = None) -> Consent:
    """The project is the workspace, or `project` for a sandbox that has none.

    `on_ask` is never asked. It is written for calls, and one that approves them all must not allow a pull.
    """
    folder = os.fsdecode(spec.workspace) if spec.workspace is not None else project or "."
    return Consent(state_folder(), folder, spec.policy, spec.on_consent)
