"""The one place that decides and records."""

from fumehood.authority.authority import Authority, Permit, permits

__all__ = ["Authority", "Permit", "permits"]
