"""Refuses new work while descriptors are short, so that the sandboxes that run can go on, and end."""

from fumehood.errors import DescriptorError
from fumehood.kernel.descriptors import free_descriptors

# The descriptors that must be free for each kind of request. Each figure leaves room for the next kind.
SANDBOX = 96
COMMAND = 40
CONNECTION = 24  # from the caller, which needs one to close a sandbox
LAUNCHING = 24  # more for each launch that is under way


def admit(what: str, needed: int) -> None:
    if free_descriptors() < needed:
        raise DescriptorError.refusing(what)
