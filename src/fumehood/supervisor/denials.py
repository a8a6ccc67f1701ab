"""Passes a sandbox's denials to those who report them: the log, the status file and the running commands."""

from collections.abc import Callable

from fumehood.model import Denial
from fumehood.supervisor.journal import Journal


class Denials:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.listeners: list[Callable[[Denial, bool], None]] = []  # each is told whether it was inferred

    def announce(self, denial: Denial, inferred: bool = False) -> None:
        """For one that the authority has logged already."""
        self.journal.failed, denial = True, self.journal.without_secrets(denial)
        for listener in self.listeners:
            listener(denial, inferred)

    def record(self, denial: Denial, inferred: bool = False) -> None:
        self.announce(denial, inferred)
        self.journal.denied(denial, inferred)
