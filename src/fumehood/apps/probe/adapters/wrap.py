"""Any runtime that is a command line, such as `docker run -i -v {workspace}:{workspace} ... {}`."""

import os
import shlex
import shutil

from fumehood.apps.probe.runtime import CommandRuntime, Invocation
from fumehood.errors import PolicyError, SetupError

MAX_TEMPLATE = 64 * 1024  # far beyond any real command line
EXAMPLE = "write it as in: --wrap 'unshare -rn {}'; {workspace} stands for the workspace's path"


class Wrap(CommandRuntime):
    """The template is split into words once, and no shell ever sees it or what is put into it."""

    # A fixed command line cannot be asked for anything, so it is held to the default request alone.
    supports = frozenset({"network.disabled", "cancel"})

    def __init__(self, template: str) -> None:
        if len(template) > MAX_TEMPLATE or "\0" in template:
            raise PolicyError("--wrap takes at most 65536 characters, and no NUL", remedy=EXAMPLE)
        try:
            words = shlex.split(template)
        except ValueError as error:
            raise PolicyError(
                f"cannot split --wrap into words: {str(error).lower()}", remedy=EXAMPLE
            ) from None
        if words.count("{}") != 1 or words[0] == "{}":
            raise PolicyError("--wrap needs a command, then {} once as a word of its own", remedy=EXAMPLE)
        if not (program := shutil.which(words[0])):
            raise SetupError(f"--wrap: no program {words[0]!r}", remedy="install it, or give its full path")
        self.name, self.template = os.path.basename(program), template
        self.words = [os.path.abspath(program), *words[1:]]  # it will be started from the workspace

    def version(self) -> str:
        return f"({self.template})"

    def command(self, request: Invocation) -> list[str]:
        # Through env(1), because a container does not inherit its client's variables.
        variables = [f"{name}={value}" for name, value in request.env.items()]
        workload = ["env", "--", *variables, *request.argv] if variables else request.argv
        words = [word.replace("{workspace}", request.workspace) for word in self.words]
        at = self.words.index("{}")
        return [*words[:at], *workload, *words[at + 1 :]]
