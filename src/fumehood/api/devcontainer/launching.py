"""From a devcontainer.json to a running sandbox. Of the policy, the file can change only the ports."""

import os
import time
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from fumehood.api.devcontainer.creating import Creation, step_failed
from fumehood.api.devcontainer.project import Project, project_folder
from fumehood.api.environments import delivery, make_run, resolve
from fumehood.api.handle import Handle, Wiring
from fumehood.api.setup.builder import Builder, reporting
from fumehood.api.starting import LaunchSpec, start
from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.devcontainer.keys import HONOURED, NOT_HONOURED, Hook, ignored_keys
from fumehood.environment.images import records, references
from fumehood.environment.lookup import tree_of
from fumehood.environment.steps import DEFAULT_PATH, cache
from fumehood.environment.steps.cache import Record
from fumehood.environment.steps.trees import resolved
from fumehood.errors import FumehoodError, PolicyError, SetupError
from fumehood.evidence.state import state_folder
from fumehood.model import plain
from fumehood.planner.accounts import account_in
from fumehood.workspace.files.host import within

START_SECONDS = 10  # a start command that takes longer is most likely a server
MAX_LINES, MAX_LINE = 5, 300  # of a failed one's output, in the error


def launch_devcontainer(spec: LaunchSpec) -> Handle:
    state = state_folder()
    if spec.continues is not None:
        from fumehood.api import continuing

        policy, top, _ = continuing.resolve(state, spec.continues, spec.policy, spec.workspace)
        spec = replace(spec, policy=policy, workspace=top)
    spec.policy.require_runnable()
    builder = Builder(spec, state, project_folder(spec), make_run)
    if spec.check_plan:  # it may refuse the workspace, which must then not even be read
        builder.check_launch()
    project = Project(spec)
    project.consent.require(project.questions)
    environment = project.environment()
    build = replace(spec, policy=replace(spec.policy, environment=environment))
    if project.file.root.dockerfile and spec.workspace is None:
        # Or the context, which the file chooses, would be taken for the project whose secrets are guarded.
        build = replace(build, workspace=project.top, check_plan=None)
    base = resolve(build)
    assert base
    notes = (*base.notes, *project.notes, *label_notes(state, base, project))
    base = replace(base, user=environment.user or base.user, notes=notes)
    builder.images.add(base.digest)
    base = with_workspace(builder, project, base)

    image = usual_variables(state, base, project) | base.env
    stored = project.file.environment(image, project.variables.without_passed())
    env = project.file.environment(image, project.variables)
    base = replace(base, env=stored)
    if project.file.create:
        base, continues = Creation(builder, project, base).done()
        spec = replace(spec, continues=continues)
    passed = {name: value for name, value in env.items() if value != stored[name]}
    try:
        handle = start(replace(spec, policy=project.published(), base=base, variables=passed), delivery)
    except SetupError as error:
        raise about_port(error, project) from None
    with ExitStack() as undo:
        undo.callback(handle.close, at_once=True)
        for hook in project.file.start:
            if not run_start_command(handle, builder, project, hook, env):
                break
        undo.pop_all()
    handle.has_run = False  # the caller's own command has not
    return handle


def about_port(error: SetupError, project: Project) -> SetupError:
    """A port of the file's is most likely taken by an earlier launch of the same file."""
    port = next((one for one in project.ports if f"cannot publish port {one}:" in error.message), None)
    if port is None or port in project.policy.network.publish:
        return error
    from fumehood.api.logs import Logs

    first, logs = "free the port", Logs()
    with suppress(FumehoodError, OSError, msgspec.DecodeError):
        for row in (row for row in logs.list() if row["status"] == "running"):
            with open(row["audit_log"], "rb") as file:
                began = msgspec.json.decode(file.readline())
            if port in began.get("publish", ()):
                name = began.get("name") or row["id"]
                how = f"`fumehood exec {name} -- COMMAND`" if began.get("joinable") else "end it first"
                first = f"the sandbox {name} has it: {how}"
    without = "start without the file's ports: --devcontainer-ignore forwardPorts,appPort"
    return SetupError(error.message, plain(f"{first}; or {without}"))


def label_notes(state: str, base: Base, project: Project) -> list[str]:
    """Editors merge the image's `devcontainer.metadata` into the file, so the result may differ here."""
    record = records.current(state, references.parse(base.reference)) if base.digest else None
    known = {*HONOURED, *NOT_HONOURED, "entrypoint"} - ignored_keys(project.policy.environment)
    if project.file.user or project.policy.environment.user:
        known -= {"remoteUser", "containerUser"}
    if not (keys := sorted(known.intersection(record.devcontainer_keys if record else ()))):
        return []
    return [
        f"The image's devcontainer.metadata label sets {', '.join(keys)}, which Fumehood does not apply. "
        "Copy what you need into devcontainer.json; --devcontainer-ignore KEYS ends this note."
    ]


def usual_variables(state: str, base: Base, project: Project) -> dict[str, str]:
    """Those that Docker adds to an image's, and that `${containerEnv:...}` often names."""
    tree = tree_of(tuple(layers.path(state, layer) for layer in base.layers))
    what = "environment.user" if project.policy.environment.user else plain(f"{project.file.path}: the user")
    home = account_in(tree, base.user, what).home
    return {"PATH": DEFAULT_PATH} | ({"HOME": home} if home else {})


def with_workspace(builder: Builder, project: Project, base: Base) -> Base:
    """The workspace keeps its own path, so a link leads there from where the file expects it."""
    mount, subfolder = project.file.mount, project.file.subfolder
    if project.is_ephemeral:
        return replace(base, workdir=os.path.normpath(f"{mount}/{subfolder}"))
    if not os.path.isdir(os.path.join(project.top, subfolder)):
        raise PolicyError(
            plain(f"{project.file.path}: workspaceFolder: the workspace has no folder {subfolder!r}"),
            "make it, or add --devcontainer-ignore workspaceFolder",
        )
    base = replace(base, subfolder=subfolder)
    if within(mount, project.top) or within(project.top, mount):
        return base
    key = cache.key_of("workspaceFolder", project.top, base.layers, mount)
    with reporting("workspaceFolder"):
        record = builder.cached(key, "workspaceFolder", (), partial(make_link, builder, key, base, mount))
    return replace(base, layers=record.layers)


def make_link(builder: Builder, key: str, base: Base, path: str) -> Record:
    with builder.stack(base.layers) as below, layers.new(builder.state) as draft:
        folder, name = os.path.split(path)
        os.makedirs(folder := os.path.join(draft.path, resolved(below, folder)), 0o755, exist_ok=True)
        os.symlink(builder.project, os.path.join(folder, name))
        layer = draft.commit()
        with layers.hold(builder.state):
            stack = layers.shorten(builder.state, [*base.layers, layer], sync=True)
            return builder.save(key, Record(layers=tuple(stack)))


def run_start_command(
    handle: Handle, builder: Builder, project: Project, hook: Hook, env: dict[str, str]
) -> bool:
    """Runs one start hook in the sandbox itself. False if it is left running, which holds back the next."""
    wiring = Wiring(
        merge_stderr=True, confirm=True, is_preparation=True
    )  # confirmed, it outlives its Process
    processes = {
        name: handle.execute([project.variables.expand(word, env) for word in argv], {}, **wiring)
        for name, argv in hook.commands.items()
    }
    deadline, has_ended = time.monotonic() + START_SECONDS, True
    for name, process in processes.items():
        try:
            result = process.wait(max(deadline - time.monotonic(), 0.001))
        except TimeoutError:
            builder.show(
                f"{name} is still running after {START_SECONDS}s, and goes on in the background", True
            )
            has_ended = False
            continue
        if result.exit_code:
            from fumehood.api.setup.running import described, failure

            said = [line[-MAX_LINE:] for line in result.stdout.splitlines() if line.strip()][-MAX_LINES:]
            details = "".join(
                f"; {plain(line)}" for line in (*said, *map(described, result.denials[:MAX_LINES]))
            )
            raise step_failed(failure(result, details), name, handle)
    return has_ended
