"""A project's devcontainer.json, read under a policy. Nothing is pulled, asked or run here."""

import os
import shlex

from msgspec.structs import replace

from fumehood.api.consenting import consent_for
from fumehood.api.parameters import encode
from fumehood.api.starting import LaunchSpec
from fumehood.environment.devcontainer import document
from fumehood.environment.devcontainer.keys import Reading
from fumehood.environment.devcontainer.variables import Variables
from fumehood.errors import DeniedError, PolicyError
from fumehood.evidence.state import state_folder
from fumehood.model import plain
from fumehood.policy import Policy
from fumehood.policy.environment import Environment


def project_folder(spec: LaunchSpec) -> str:
    given = os.fsdecode(encode("." if spec.workspace is None else spec.workspace, "the workspace"))
    if not os.path.isdir(given):
        raise PolicyError(f"the workspace {given!r} is not a folder", "correct the path")
    return os.path.realpath(given)


class Project:
    """With no workspace the file is looked for in the current folder, none of which the sandbox sees."""

    def __init__(self, spec: LaunchSpec) -> None:
        policy, chosen = spec.policy, spec.policy.environment
        self.policy, self.top = policy, project_folder(spec)
        self.is_ephemeral = spec.workspace is None or policy.filesystem.mode == "ephemeral"
        path = document.find(self.top, chosen.devcontainer)
        self.variables = Variables(self.top, path, policy.env, spec.environ)
        data = document.read(self.top, path, self.require_visible)
        self.file = file = Reading(data, path, self.top, chosen, self.variables).result()
        if self.is_ephemeral:
            self.variables.set_folder("container", os.path.normpath(f"{file.mount}/{file.subfolder}"))
        self.consent = consent_for(spec, self.top)
        self.image = file.root.image and self.consent.exact(file.root.image, path)
        # The host's own network needs no publishing, and a policy that says "disabled" stays so.
        can_publish = policy.network.mode == "proxy" or not policy.network.mode_is_stated
        self.ports = file.ports if can_publish else ()
        self.notes = []
        if file.ports and not self.ports and policy.network.mode == "disabled":
            self.notes.append("The devcontainer's ports are not published, since the network is disabled.")
        self.questions = self.consent.questions(path, filter(None, [self.image]), self.ports)

    def require_visible(self, target: str) -> None:
        """A workload can make the file a link to one that it may not read."""
        from fumehood.api.setup.project import Project as Files

        files = Files(state_folder(), self.top, self.policy)
        if why := files.withheld(files.tree)(name := files.relative(target)):
            message = f"the devcontainer file is a link to {name}, which {why}"
            raise DeniedError(plain(message), "replace the link with a file")

    def environment(self) -> Environment:
        """The policy's table with the file's root. Use it only once there is consent."""
        root, chosen = self.file.root, replace(self.policy.environment, devcontainer=False)
        chosen = replace(chosen, user=chosen.user or self.file.user)
        if not root.has_root:
            return chosen
        return replace(
            chosen,
            image=self.image,
            dockerfile=root.dockerfile,
            context=root.context,
            args=root.args,
            target=root.target,
        )

    def published(self) -> Policy:
        return self.policy.merged({"network": {"publish": list(self.ports)}}) if self.ports else self.policy


def explained(policy: Policy, workspace: str) -> Policy:
    """For `explain`: the policy that a run would have, with notes on what else the file does."""
    project = Project(LaunchSpec(policy, workspace))
    file, is_open = project.file, any(question.kind == "image" for question in project.questions)
    notes = [f"{file.path} is used.", *project.notes]
    notes += [f"Its {one.kind} {one.name} still needs consent." for one in project.questions]
    if names := sorted({*file.container_env, *file.remote_env}):
        notes.append(f"It sets {', '.join(names)}.")
    for hooks, when in ((file.create, "once"), (file.start, "at each start")):
        commands = (pair for hook in hooks for pair in hook.commands.items())
        notes += [f"Its {name} runs {when}: {shlex.join(argv)}" for name, argv in commands]
    environment = policy.environment if is_open else project.environment()
    return replace(project.published(), environment=environment, notes=(*policy.notes, *map(plain, notes)))
