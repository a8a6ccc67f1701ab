"""An agent's program when the root is an image: the image's own if it has one, and otherwise the host's."""

import os
import re

from fumehood.apps.agent.catalogue import Agent
from fumehood.apps.agent.program import Program, find_program, locate
from fumehood.environment import layers
from fumehood.environment.lookup import tree_of
from fumehood.errors import SetupError
from fumehood.ipc.plan import Plan
from fumehood.planner.programs import HEADER
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import read_start, within_any

LOADER = rb"(/[\w/.+-]*/ld-[\w.+-]+)\0"  # named among an ELF file's first headers
ELF_HEADERS = 4096


def host_program(agent: Agent) -> Program:
    """To fall back on. The host's system is not mounted, so what is installed there needs a grant too."""
    if locate(agent) is None and "/" not in agent.profile.command:
        return Program(agent.profile.command, ())
    program = find_program(agent)
    real = os.path.realpath(program.path)
    if not within_any(program.path, FOLDERS) and not within_any(real, FOLDERS):
        return program
    # Its own package alone, as all of the system's would cover the image's npm.
    package = re.match(r".*?/node_modules/(@[^/]+/)?[^/]+", real)
    return Program(real, (package[0] if package else real,))


def program_to_run(agent: Agent, fallback: Program, plan: Plan, state: str) -> str:
    assert plan.image
    tree = tree_of(tuple(layers.path(state, id) for id in plan.image.layers))
    folders = os.fsdecode(plan.env[b"PATH"]).split(":")

    def find(name: str) -> str | None:
        paths = [name] if "/" in name else [f"{folder}/{name}" for folder in folders if folder[:1] == "/"]
        return next(filter(tree.is_program, paths), None)

    if "/" not in agent.profile.command and (own := find(agent.profile.command)):
        return own
    install = f": {how}" if (how := agent.profile.install) else ""
    remedy = f"install it in the image, with environment.setup{install}"
    if "/" not in fallback.path:
        raise SetupError(f"neither the image nor the host has `{agent.profile.command}`", remedy)
    granted = [mount.target for mount in plan.mounts if mount.source]
    for needed in _interpreters(fallback.path):
        if not (find(needed) or within_any(needed, granted)):
            raise SetupError(f"the host's {agent.title} needs {needed!r}, which the image lacks", remedy)
    return fallback.path


def _interpreters(program: str) -> list[str]:
    start = read_start(program, ELF_HEADERS)
    if start.startswith(b"\x7fELF"):
        return [os.fsdecode(path) for path in re.findall(LOADER, start)[:1]]
    words = os.fsdecode(start[2:HEADER].partition(b"\n")[0]).split() if start.startswith(b"#!") else []
    named = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return words[:1] + (named[:1] if words and words[0].endswith("/env") else [])
