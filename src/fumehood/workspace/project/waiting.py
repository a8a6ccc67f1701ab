"""Tells a launch about earlier runs' held changes. Every launch imports this module."""

import os
from contextlib import suppress

HELD_FOR = "held-for"  # a file in a stage of held changes, with the workspace's path


def still_waiting(state: str, workspace: str) -> list[str]:
    """A note on earlier runs' held changes, which this run does not see."""
    found = []
    with suppress(FileNotFoundError):
        for id in sorted(os.listdir(f"{state}/staged")):
            with suppress(OSError), open(f"{state}/staged/{id}/{HELD_FOR}", "rb") as file:
                found += [id] * (file.read() == os.fsencode(workspace))
    more = f" and {len(found) - 3} more" * (len(found) > 3)
    words = (
        f"Changes by {', '.join(found[:3])}{more} to files that the host runs still wait for "
        "`fumehood apply` or `discard`. This run has the files without them, and `git commit -a` would "
        "record that of those that git tracks."
    )
    return [words] * bool(found)
