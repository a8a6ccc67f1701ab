"""Tells a launch about earlier runs' held changes. Every launch imports this module."""

import os
from contextlib import suppress

from fumehood.workspace.files.host import list_names
from fumehood.workspace.files.wording import first_few

HELD_FOR = "held-for"  # a file in a stage of held changes, with the workspace's path


def still_waiting(state: str, workspace: str) -> list[str]:
    """A note on earlier runs' held changes, which this run does not see."""
    found = []
    for id in sorted(list_names(f"{state}/staged")):
        with suppress(OSError), open(f"{state}/staged/{id}/{HELD_FOR}", "rb") as file:
            found += [id] * (file.read() == os.fsencode(workspace))
    if not found:
        return []
    from fumehood.workspace.project.held_tracked import holds_tracked_file

    words = (
        f"Changes by {first_few(found, 3)} to files that the host runs still wait for "
        "`fumehood apply` or `discard`. This run does not see those changes."
    )
    if any(holds_tracked_file(state, id) for id in found):
        words += " Git tracks some of the files, so `git commit -a` would record them without the changes."
    return [words]
