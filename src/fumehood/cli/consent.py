"""Asks the person at the terminal about an image or port that a workspace's file names."""

import os
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from fumehood.environment.consent import Question

REMOTE = "Pulling it contacts its registry with your logins, whatever the policy's network allows."
LOCAL = "It is read from that path on this machine, whatever the policy's paths allow."
PORT = "It would be opened on this machine's loopback."


def terminal_asker() -> "Callable[[Question], bool] | None":
    """None without a terminal: piped input would answer a question that nobody has seen."""
    return ask if os.isatty(0) and os.isatty(2) else None


def ask(question: "Question") -> bool:
    import termios

    from fumehood.cli.approval_text import PAUSE, visible
    from fumehood.policy.environment import LOCAL_FORMS

    is_local = question.name.partition(":")[0] in LOCAL_FORMS
    lines = [
        f"fumehood: {visible(question.file)} names the {question.kind}",
        f"    {visible(question.name)}",
        PORT if question.kind == "port" else LOCAL if is_local else REMOTE,
        "A sandbox may have written that file. A yes is remembered for this project.",
    ]
    print(*lines, sep="\n", file=sys.stderr, flush=True)
    termios.tcdrain(2)
    time.sleep(PAUSE)
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed before the name was shown is no answer
    print("Allow it? [y/N] ", end="", file=sys.stderr, flush=True)
    typed = os.read(0, 4096)
    if not typed.endswith(b"\n"):
        print(file=sys.stderr, flush=True)
    return typed.lower() in (b"y\n", b"yes\n")
