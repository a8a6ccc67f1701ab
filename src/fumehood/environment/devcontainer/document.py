"""Finds a devcontainer.json, and reads its JSON with comments and trailing commas.

That dialect is the editors'. The json5 package reads a wider one, so it would take files that they refuse,
and it needs 0.2 s for 20 KiB, at every launch. So comments and last commas are blanked, and `json` parses.
"""

import glob
import json
import os
import re
from collections.abc import Callable
from typing import Any

from fumehood.errors import PolicyError
from fumehood.evidence.state import cause
from fumehood.model import plain
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.host import lineage, within
from fumehood.workspace.files.tree import open_file

MAX_BYTES = 256 * 1024  # editor settings make the largest real files, of some 20KiB
FOLDER, NAME = ".devcontainer", "devcontainer.json"
USUAL = (f"{FOLDER}/{NAME}", f".{NAME}")

# A string matches first, so that nothing in it is taken for syntax. Each branch always ends, in linear time.
_STRING = r'"(?:[^"\\\n]|\\.|(?!))*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*+|/\*.*?\*/)|/\*.*+", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|[\[{{]\s*+,|(,)(?=\s*+[\]}}])", re.DOTALL)


def find(workspace: str, named: str | bool) -> str:
    """The file's absolute path. A relative name starts at the workspace."""
    if isinstance(named, str):
        path = os.path.normpath(os.path.join(workspace, os.path.expanduser(named)))
        path = os.path.join(path, NAME) if os.path.isdir(path) else path
        if not os.path.lexists(path):
            remedy = "give its path from the workspace; a command goes after --: `--devcontainer -- COMMAND`"
            raise PolicyError(f"there is no devcontainer file {plain(path)}", remedy)
        return path
    for name in USUAL:
        if os.path.lexists(path := os.path.join(workspace, name)):
            return path
    folder = inside(workspace, os.path.join(workspace, FOLDER))
    found = [f"{FOLDER}/{name}" for name in sorted(glob.glob(f"*/{NAME}", root_dir=folder))]
    if len(found) == 1:
        return os.path.join(workspace, found[0])
    if found:
        remedy = f"choose one with --devcontainer FILE: {plain(', '.join(found[:10]))}"
        raise PolicyError(f"{plain(workspace)} has {len(found)} devcontainer files", remedy)
    raise PolicyError(
        f"{plain(workspace)} has no {' or '.join(USUAL)}", "name one with --devcontainer FILE, or use --image"
    )


def inside(workspace: str, path: str) -> str:
    """The path with its links resolved, if that is in the workspace."""
    if not within(resolved := os.path.realpath(path), workspace):
        raise PolicyError(
            f"{plain(path)} leads out of the workspace",
            "put the file itself in the workspace, or choose a wider one with --workspace",
        )
    return resolved


def read(workspace: str, path: str, check_link: Callable[[str], object] | None = None) -> dict[str, Any]:
    """A path that the user gave may be anywhere, but no link that the workspace holds may lead out.

    `check_link` gets the file that such a link leads to, and raises to refuse it.
    """
    is_projects = any(within(os.path.realpath(step), workspace) for step in lineage(os.path.dirname(path)))
    resolved = inside(workspace, path) if is_projects else os.path.realpath(path)
    if check_link and is_projects and resolved != path:
        check_link(resolved)
    top = workspace if is_projects else os.path.dirname(resolved)
    try:
        with (
            nofollow.holder(top, os.path.relpath(resolved, top)) as place,
            open(open_file(*place), "rb") as file,
        ):
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "it must be a regular file that you can read"
        raise PolicyError(f"cannot read {plain(path)}: {cause(error)}", remedy) from None
    try:
        return parse(raw)
    except PolicyError as error:
        raise error.within(plain(path)) from None


def parse(raw: bytes) -> dict[str, Any]:
    """An error never quotes the text. Of two equal keys the later counts, as in the editors."""
    if len(raw) > MAX_BYTES:
        raise PolicyError("is larger than 256KiB", "check that this is the devcontainer file")
    try:
        text = raw.decode(json.detect_encoding(raw))
        data = json.loads(_LAST_COMMA.sub(_blank, _COMMENT.sub(_blank, text)), strict=False)
    except UnicodeDecodeError:
        raise PolicyError("is not valid UTF-8", "save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        raise PolicyError(problem, "check the quotes, commas, brackets and comments there") from None
    except (RecursionError, ValueError):
        raise PolicyError("nests too deeply, or has too long a number", "simplify it") from None
    if not isinstance(data, dict):
        raise PolicyError("is not a JSON object", 'write one such as {"image": "python:3.12-slim"}')
    return data


def _blank(found: re.Match[str]) -> str:
    """Spaces keep the lines and columns of errors right."""
    return re.sub(r"[^\n]", " ", found[0]) if found[1] else found[0]
