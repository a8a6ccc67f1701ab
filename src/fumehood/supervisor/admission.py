"""Refuses new work while descriptors are short, so that the sandboxes that run can go on, and end."""

from fumehood.errors import DescriptorError
from fumehood.kernel.descriptors import free_descriptors

# What must be free. Each leaves room for those below it, and the last for the supervisor's own checks.
SANDBOX = 96
COMMAND = 40
CONNECTION = 24  # from the caller, which needs one to close a sandbox
LAUNCHING = 24  # more for each sandbox that has yet to get its own


def admit(what: str, needed: int) -> None:
    if free_descriptors() < needed:
        raise DescriptorError.refusing(what)
