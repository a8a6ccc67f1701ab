"""`fumehood.screen`: a heuristic check of text that is about to be given to a model."""

from collections.abc import Callable

from fumehood.errors import FumehoodError
from fumehood.model import Record
from fumehood.protocols.screen import Finding, excerpt, screen_text


class Screened(Record, frozen=True):
    text: str  # without invisible characters, control characters and terminal escapes
    flagged: bool
    findings: list[Finding]


def screen(text: str, classifier: Callable[[str], bool | str | None] | None = None) -> Screened:
    """Strips what cannot be seen, and flags likely injected instructions. It misses careful attacks.

    `classifier` gets the stripped text, and flags it by returning True or a reason. So does its failure.
    """
    if not isinstance(text, str):
        raise FumehoodError(f"screen takes a str, not {type(text).__name__}", remedy="decode it first")
    text, findings = screen_text(text)
    if classifier is not None:
        try:
            verdict = classifier(text)
            if not isinstance(verdict, bool | str | None):  # a score or a coroutine is no verdict
                findings.append(Finding("classifier_error", f"it returned a {type(verdict).__name__}"))
            elif verdict:
                findings.append(Finding("classifier", "" if verdict is True else excerpt(verdict)))
        except Exception as error:
            findings.append(Finding("classifier_error", f"it raised {type(error).__name__}"))
    return Screened(text, bool(findings), findings)
