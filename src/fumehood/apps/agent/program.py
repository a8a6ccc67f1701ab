"""Finds an agent's program, and what must be granted for it to run: never the folder with its login."""

import os
import re
import shutil
from typing import NamedTuple

from fumehood.apps.agent.catalogue import Agent
from fumehood.apps.agent.placeholders import host_path
from fumehood.apps.agent.profile import ONE_PROGRAM
from fumehood.errors import SetupError
from fumehood.planner.programs import interpreter, is_script_with_secret
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import Host, parent, within_any

MAX_NEIGHBOURS = 10_000  # of a script, to look through


class Program(NamedTuple):
    path: str  # as it was found, since a version manager's shim goes by its own name
    needs: tuple[str, ...]  # to be granted for reading


def locate(agent: Agent) -> str | None:
    """Relative entries of PATH are passed over: they would let a project supply the agent."""
    command, folder = agent.profile.command, parent(agent.document.path)
    if "/" in command:
        return shutil.which(host_path(command, folder))
    places = [place for place in os.get_exec_path() if place.startswith("/")]
    places += [host_path(place, folder) for place in agent.profile.folders]
    return shutil.which(command, path=":".join(places)) if places else None


def find_program(agent: Agent) -> Program:
    if (path := locate(agent)) is None:
        remedy = f"install it: {how}" if (how := agent.profile.install) else "install it, or add it to PATH"
        if len(agent.profile.command.split()) > 1:
            message = f"{agent.place('command')}: no program is named `{agent.profile.command}`"
            raise SetupError(message, ONE_PROGRAM)
        raise SetupError(f"{agent.title} is not installed: there is no `{agent.profile.command}`", remedy)
    real = os.path.realpath(path)
    packages, is_package, _ = real.partition("/node_modules/")
    needs, beside = [path], f"{parent(real)}/node_modules"
    if is_package:  # all of them, since bun, yarn and pnpm keep a package's dependencies beside it
        needs.append(f"{packages}/node_modules")
    elif is_script_with_secret(Host(), real):
        remedy = (
            "move the secret to a variable or a file, or name the program itself in a profile's `command`"
        )
        raise SetupError(f"{path} is a script that holds a secret, which the agent could read", remedy)
    elif interpreter(real) and os.path.isdir(beside) and not os.path.islink(beside):
        needs.append(beside)  # the script starts the package that is there
    return Program(path, tuple(need for need in needs if not within_any(need, FOLDERS)))


def imported_neighbours(program: str) -> list[str]:
    """The files and folders beside a script that it seems to load. They are not granted with it."""
    host, real = Host(), os.path.realpath(program)
    if "/node_modules/" in real or not interpreter(real):
        return []
    lines = host.read(real).decode(errors="replace").splitlines()
    loading = (line for line in lines if re.search(r"\b(import|require|source)\b|^\s*\. ", line))
    words = {word for line in loading for word in re.findall(r"[\w-]+", line)}
    entries = host.entries(parent(real), MAX_NEIGHBOURS)
    return sorted(one.path for one in entries if one.name.partition(".")[0] in words and one.path != real)
