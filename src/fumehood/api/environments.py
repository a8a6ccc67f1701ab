"""What a sandbox's root starts from: the policy's image or Dockerfile, with its set-up done."""

from typing import TYPE_CHECKING

from fumehood.environment.base import Base
from fumehood.evidence.state import state_folder

if TYPE_CHECKING:
    from fumehood.api.launching import LaunchSpec


def resolve(spec: "LaunchSpec") -> Base | None:
    """None if the root is made from the host's system."""
    environment = spec.policy.environment
    environment.require_root()
    if environment.image is None:
        return None
    from fumehood.environment.images import ensure

    return ensure(state_folder(), environment.image, spec.on_progress)
