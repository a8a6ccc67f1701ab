"""Writes TOML. Untrusted text is quoted or escaped, so that it cannot start a line of its own."""

import os
from collections.abc import Iterable, Mapping

from fumehood.authority.wording import quoted
from fumehood.workspace.files.host import within

MAX_COMMENT = 600  # characters; a path can be far longer than anyone reads


def comment(text: str) -> str:
    short = text if len(text) <= MAX_COMMENT else text[:MAX_COMMENT] + "..."
    return "# " + "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in short)


def array(key: str, entries: Iterable[str], remarks: Mapping[str, str], off: Mapping[str, str]) -> list[str]:
    """One entry a line. Those in `off` are commented out, each with its reason."""
    lines = [
        f"  {quoted(entry)}," + (f"  {comment(remarks[entry])}" if remarks.get(entry) else "")
        for entry in entries
    ]
    lines += [f"  # {quoted(entry)},  {comment(why)}" for entry, why in off.items()]
    return [f"{key} = [", *lines, "]"] if lines else []


def policy_path(path: str, workspace: str) -> str:
    """An absolute path as a policy has it: relative if it is in the workspace."""
    if not within(path, workspace):
        return path
    relative = os.path.relpath(path, workspace)
    return f"./{relative}" if relative[0] in "~ " else relative


def table(name: str, lines: list[str]) -> list[str]:
    return ["", f"[{name}]", *lines] if lines else []
