"""Builds `environment.setup`. The inputs are copied to the workspace's own path, where the commands run."""

import re
from functools import partial

from msgspec.structs import replace

from fumehood.api.setup import outputs
from fumehood.api.setup.builder import Builder, reporting
from fumehood.api.setup.project import Project
from fumehood.environment.base import Base
from fumehood.environment.steps import SHELL
from fumehood.environment.steps.kinds import Copy, Run
from fumehood.ipc.plan import EPHEMERAL_WORKSPACE
from fumehood.policy.environment import Environment

MANAGERS = ("apt-get", "apt", "apk", "dnf", "microdnf", "yum", "zypper")
VERBS = {"update", "upgrade", "dist-upgrade", "install", "add", "clean", "autoremove", "remove", "purge"}
WORD = r"-[yq]+|--(?!.*(?:conf|dir|file|root|repo|key))[a-z-]+|[A-Za-z0-9][\w+.:~=-]*"
FILE_ENDINGS = (".deb", ".rpm", ".apk", ".dsc", ".changes")
CLEANING = r"rm -[rf]+( /var/(lib/apt/lists|cache/\w+)(/\*)?)+"


def build(builder: Builder, project: Project, environment: Environment, base: Base) -> Base:
    """Steps that only install system packages come before the inputs do."""
    is_mounted = builder.spec.workspace is not None and builder.spec.policy.filesystem.mode != "ephemeral"
    workspace = project.top if is_mounted else base.workdir or EPHEMERAL_WORKSPACE
    with reporting("environment.inputs"):
        sources = tuple(map(project.relative, environment.inputs))
    inputs = Copy("environment.inputs", workspace + "/", sources, keeps_parents=True, needs_matches=True)
    files = partial(project.selector, project.tree)
    with reporting(inputs.title):
        builder.files(inputs, files)  # a mistake is reported before a long step, not after it
    before = None
    for number, command in enumerate(environment.setup, 1):
        is_system = installs_system_packages(command)
        if before is None and not is_system:
            base = before = builder.copy(base, inputs, files)
        title = f"setup {number}/{len(environment.setup)} `{' '.join(command.split())}`"
        user = "0" if is_system else environment.user or base.user  # a package manager works only as root
        base = builder.run(base, Run(title, (*SHELL, command), base.env, workspace if before else "/", user))
    if not is_mounted:  # nothing covers the folder, and the sandbox starts in it
        return base if before else builder.copy(base, inputs, files)
    if before is None:
        return base
    with reporting("environment.setup"):
        record = outputs.kept(builder, before, base, workspace)
    return replace(base, layers=record.layers, outputs=record.outputs)


def installs_system_packages(command: str) -> bool:
    """Whether it does nothing else, and names no file.

    Such a step is not shown the inputs. So its result cannot depend on them, however this judges it.
    """
    for part in re.split(r"&&|[;\n]", command.replace("\\\n", " ")):
        words = [word for word in part.split() if word not in ("sudo", "DEBIAN_FRONTEND=noninteractive")]
        if not words or re.fullmatch(CLEANING, " ".join(words)):
            continue
        are_names = all(re.fullmatch(WORD, word) and not word.endswith(FILE_ENDINGS) for word in words)
        if not (words[0] in MANAGERS and VERBS.intersection(words) and are_names):
            return False
    return True
