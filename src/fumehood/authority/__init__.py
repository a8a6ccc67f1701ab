"""The one place that decides and records."""

from fumehood.authority.authority import Authority

__all__ = ["Authority"]
