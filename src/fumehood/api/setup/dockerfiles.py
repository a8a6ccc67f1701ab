"""Builds `environment.dockerfile`. All of it is checked, and its images agreed to, before a step runs."""

import os
import re
from functools import partial

from msgspec.structs import replace

from fumehood.api.consenting import consent_for
from fumehood.api.setup.builder import Builder, Source, reporting
from fumehood.api.setup.project import MAX_READ, Project
from fumehood.environment.base import Base
from fumehood.environment.dockerfile.stages import ELSEWHERE, SCRATCH, Origin, Stages
from fumehood.environment.dockerfile.syntax import located, parse
from fumehood.environment.dockerfile.translation import translate
from fumehood.environment.steps.kinds import Copy
from fumehood.environment.steps.patterns import Ignored
from fumehood.environment.steps.trees import Folder, resolved
from fumehood.errors import PolicyError
from fumehood.model import plain
from fumehood.policy.environment import Environment


def build(builder: Builder, project: Project, environment: Environment) -> Base:
    assert environment.dockerfile
    with reporting("environment.dockerfile"):
        home = project if builder.spec.workspace is not None else holder(project, environment.dockerfile)
        file = home.relative(environment.dockerfile)
        if (content := home.read(file)) is None:
            raise PolicyError(plain(f"there is no {file} in {home.top}"), "correct the path")
    with reporting("environment.context"):
        context = resolved(project.tree, project.relative(environment.context or os.path.dirname(file)))
        if not ((found := project.tree.look(context)) and found.is_folder):
            raise PolicyError(plain(f"there is no folder {context} in {project.top}"), "correct the path")
        lines = home.read(f"{file}.dockerignore")
        ignored = ignored_by(project.read(os.path.join(context, ".dockerignore")) if lines is None else lines)
    stages = Stages(parse(content, plain(file)), plain(file), environment.args, environment.target)
    images, shells = agreed_images(builder, stages, file)
    translations = translate(stages, images, shells)

    built: dict[Origin | None, Base] = dict(images.items())
    folder = Folder(os.path.join(project.top, context).rstrip("/"), "the Dockerfile's context")

    def source(step: Copy) -> Source:
        return built.get(step.origin) or partial(project.selector, folder, ignored)

    for number, stage in translations.items():
        base = built[stages.parents[number]]
        for step in stage.steps:
            if isinstance(step, Copy):
                base = builder.copy(base, step, source(step))
            else:
                base = builder.run(base, step, list(map(source, step.mounts)))
        built[number] = replace(base, env=stage.env, workdir=stage.workdir, user=stage.user)
    if not built[stages.target].layers:
        raise PolicyError(plain(f"{file}: the stage has no files"), "COPY some, or start FROM an image")
    builder.notes += map(plain, translations[stages.target].notes())
    builder.notes += [
        f"{plain(file)} has no ARG {name}, so its value is not used." for name in stages.unused_args()
    ]
    return built[stages.target]


def holder(project: Project, dockerfile: str) -> Project:
    """With no workspace, a Dockerfile that the caller names in full may lie outside its context."""
    folder = os.path.realpath(os.path.dirname(dockerfile))
    if not os.path.isabs(dockerfile) or f"{folder}/".startswith(project.top + "/"):
        return project
    return Project(project.state, folder, project.policy)


def ignored_by(content: bytes | None) -> Ignored:
    with located(".dockerignore"):
        if len(content or b"") > MAX_READ:
            raise PolicyError("it is larger than 1MiB", "name whole folders")
        # Unread, it would let every file in, so UTF-16 is read too.
        encoding = "utf-16" if content and content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return Ignored(re.split("[\r\n]", (content or b"").decode(encoding, "replace")))


def agreed_images(
    builder: Builder, stages: Stages, file: str
) -> tuple[dict[str, Base], dict[str, tuple[str, ...]]]:
    """The images by their names in the file, and the SHELL of each."""
    consent = consent_for(builder.spec, builder.project)
    consent.require(consent.questions(file, stages.images))  # a refusal names them all
    images, shells = {SCRATCH: Base((), SCRATCH)}, {}
    for name, place in stages.images.items():
        with reporting(place):
            record = builder.stored(reference := consent.image(name, file))
            if record.has_triggers and name in stages.parents.values():
                raise PolicyError(
                    plain(f"the image {name} has ONBUILD instructions, which are not supported"),
                    f"start FROM the image that it was made from, and write them out; {ELSEWHERE}",
                )
        images[name], shells[name] = record.as_base(reference), record.shell
    return images, shells
