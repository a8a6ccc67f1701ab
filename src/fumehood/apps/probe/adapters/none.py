"""A plain subprocess: the baseline that every containment case must catch."""

from fumehood.apps.probe.runtime import FEATURES, CommandRuntime, Invocation


class Unconfined(CommandRuntime):
    name = "none"
    supports = FEATURES  # it takes every request and ignores it, so it is excused from nothing

    def command(self, request: Invocation) -> list[str]:
        return request.argv
