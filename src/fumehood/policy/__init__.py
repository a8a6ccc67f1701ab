"""The policy file: its format, and the checked values that it holds."""

from fumehood.policy.schema import Policy

__all__ = ["Policy"]
