"""Finds an agent's program, and what must be granted for it to run: never the folder with its login."""

import os
import shutil
from typing import NamedTuple

from fumehood.apps.agent.catalogue import Agent
from fumehood.apps.agent.placeholders import host_path
from fumehood.errors import SetupError
from fumehood.planner.programs import interpreter, is_script_with_secret
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import Host, parent, within_any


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
