"""Which of a Dockerfile's stages a build needs, and the images that those name."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from fumehood.environment.dockerfile import words
from fumehood.environment.dockerfile.syntax import Instruction, located
from fumehood.errors import PolicyError
from fumehood.model import plain

SCRATCH = "scratch"
MAX_EXPANDED = 16 << 20
FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network"),
    "COPY": ("from", "chmod", "chown", "link", "exclude", "parents"),
    "ADD": ("chmod", "chown", "link", "exclude", "unpack"),
    **dict.fromkeys(("ENV", "ARG", "WORKDIR", "USER", "SHELL"), ()),
}
WITHOUT_EFFECT = ("LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME", "CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK")
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
ELSEWHERE = "or build the image with another tool, and name it in environment.image"

Origin = int | str  # an earlier stage's number, or an image


class Stage(NamedTuple):
    name: str
    start: Instruction
    instructions: list[Instruction]


class Stages:
    """As in BuildKit, a stage that the target does not depend on is neither checked nor built."""

    def __init__(
        self, instructions: list[Instruction], file: str, args: Mapping[str, str], target: str | None
    ) -> None:
        self.args, self.all = args, list[Stage]()
        self.globals = platform_args()
        self.globals |= {name: args[name] for name in self.globals if name in args}
        self.declared = set(self.globals)
        self.room = MAX_EXPANDED
        for instruction in instructions:
            with located(f"{instruction.place}: {instruction.name}"):
                self.add(instruction)
        with located(file):
            self.target = self.chosen(target)
        self.parents: dict[int, Origin] = {}  # of the stages that are needed
        self.images: dict[str, str] = {}  # with the first place that names each
        wanted = {self.target}
        for number in range(self.target, -1, -1):
            if number in wanted:
                wanted.update(origin for origin in self.needs(number) if isinstance(origin, int))

    def add(self, instruction: Instruction) -> None:
        if instruction.name not in (*FLAGS, *WITHOUT_EFFECT, "ONBUILD"):
            raise PolicyError("there is no such instruction", "correct it, or end the line above with \\")
        if instruction.name == "ARG":
            self.declared.update(word.partition("=")[0] for word in words.split(instruction.text))
        if instruction.name == "FROM":
            found = re.fullmatch(r"\S+(?:\s+as\s+([a-z][\w.-]*))?", instruction.text, re.IGNORECASE)
            if not found:
                raise PolicyError("it takes an image, and perhaps a name", "write FROM IMAGE [AS NAME]")
            if (name := (found[1] or "").lower()) and any(name == stage.name for stage in self.all):
                raise PolicyError(f"an earlier stage is named {name[:80]} too", "rename one")
            self.all.append(Stage(name, instruction, []))
        elif self.all:
            self.all[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            check(instruction)
            declare(instruction, self.globals, {}, self.args, {})
        else:
            raise PolicyError("only ARG can come before the first FROM", "move it down")

    def chosen(self, target: str | None) -> int:
        names = [stage.name for stage in self.all]
        if not names:
            raise PolicyError("it has no FROM", "start it with FROM IMAGE")
        if target is not None and target.lower() not in names:
            known = ", ".join(filter(None, names))[:400] or "none has a name"
            raise PolicyError(f"it has no stage named {target}", f"correct environment.target ({known})")
        return len(names) - 1 if target is None else names.index(target.lower())

    def needs(self, number: int) -> list[Origin]:
        stage, origins = self.all[number], list[Origin]()
        for instruction in (stage.start, *stage.instructions):
            with located(f"{instruction.place}: {instruction.name}"):
                check(instruction)
                if instruction is stage.start:
                    self.parents[number] = self.parent(instruction, number)
                    named = [self.parents[number]]
                else:
                    mounts = (options_of(mount).get("from") for mount in instruction.flag("mount"))
                    names = (*instruction.flag("from"), *filter(None, mounts))
                    named = [self.origin(name, number) for name in names]
            origins += named
            for image in named:
                if isinstance(image, str) and image != SCRATCH:
                    self.images.setdefault(image, instruction.place)
        return origins

    def parent(self, start: Instruction, number: int) -> Origin:
        own = platform_args()["BUILDPLATFORM"]
        for written in start.flag("platform"):
            platform = words.expand(written, self.globals, start.escape)
            if platform.removesuffix("/v8").removesuffix("/v1") not in ("", "linux", own, own[6:]):
                raise PolicyError(f"--platform={platform[:80]} is not this machine's, {own}", "remove it")
        name = words.expand(start.text.split()[0], self.globals, start.escape)
        if not name:
            raise PolicyError("the image's name is empty", "give its ARG a value, above the first FROM")
        earlier = [stage.name for stage in self.all[:number]]
        return earlier.index(name.lower()) if name.lower() in earlier else name

    def origin(self, written: str, number: int) -> Origin:
        """What `--from` means in this stage."""
        if "$" in written:
            remedy = "add `FROM $NAME AS source` above, and copy from that stage"
            raise PolicyError("Docker replaces no variables in --from", remedy)
        name, names = words.expand(written, {}), [stage.name for stage in self.all]
        if not name:
            raise PolicyError("--from is empty", "write --from=STAGE")
        if not re.fullmatch("[0-9]{1,9}", name) and name.lower() not in names:
            return name
        if (found := names.index(name.lower()) if name.lower() in names else int(name)) >= number:
            raise PolicyError(f"--from={name[:80]} is not an earlier stage", "move that stage above this one")
        return found

    def counted(self, text: str) -> str:
        """Each word has a bound, but a file can hold many."""
        self.room -= len(text)
        if self.room < 0:
            raise PolicyError("with its variables replaced, the file is over 16MiB", "put long text in files")
        return text

    def unused_args(self) -> list[str]:
        return [plain(name) for name in self.args if name not in self.declared]


def check(instruction: Instruction) -> None:
    if instruction.name == "ONBUILD":
        raise PolicyError("it is not supported", "put its instruction in the stage that needs it")
    if instruction.name in WITHOUT_EFFECT:
        return
    for flag, _ in instruction.flags:
        if flag not in FLAGS[instruction.name]:
            raise PolicyError(f"--{flag[:80]} is not supported", f"remove it; {ELSEWHERE}")
        if flag not in ("mount", "exclude") and instruction.flag(flag)[1:]:
            raise PolicyError(f"--{flag} is there twice", "remove one")
    if not instruction.text:
        raise PolicyError("it needs an argument", "add one, or remove the line")


def declare(
    instruction: Instruction,
    values: dict[str, str],
    env: Mapping[str, str],
    given: Mapping[str, str],
    outer: Mapping[str, str],
) -> None:
    """Adds an ARG's names to `values`. One with no value here or among the `outer` ones stays unset."""
    for word in words.split(instruction.text, instruction.escape):
        name, has_default, default = word.partition("=")
        if not name:
            raise PolicyError("a name is empty", "write ARG NAME=value, with no space at the =")
        if name in given:
            values[name] = given[name]
        elif has_default:
            values[name] = words.expand(default, {**values, **env}, instruction.escape)
        elif name in outer:
            values[name] = outer[name]
        check_size(values)


def check_size(variables: Mapping[str, str]) -> None:
    if len(variables) > 1000 or sum(map(len, variables.values())) > words.MAX_VALUE:
        raise PolicyError("there are over 1,000 variables, or 128KiB of them", "put the text in a file")


def options_of(mount: str) -> dict[str, str]:
    pairs = (option.partition("=") for option in re.sub("[\"']", "", mount).split(","))
    return {name.lower(): value for name, _, value in pairs}


def platform_args() -> dict[str, str]:
    machine = os.uname().machine
    arch = ARCHITECTURES.get(machine, machine)
    values = {"PLATFORM": f"linux/{arch}", "OS": "linux", "ARCH": arch, "VARIANT": ""}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}
