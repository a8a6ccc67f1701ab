"""Turns each stage's instructions into steps. All of it is done before any step runs."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Mapping

from fumehood.environment.base import Base
from fumehood.environment.dockerfile import words
from fumehood.environment.dockerfile.stages import (
    ELSEWHERE,
    WITHOUT_EFFECT,
    Stages,
    check_size,
    declare,
    options_of,
)
from fumehood.environment.dockerfile.syntax import Instruction, located
from fumehood.environment.steps import DEFAULT_PATH, SHELL, modes
from fumehood.environment.steps.kinds import Copy, Run
from fumehood.environment.steps.patterns import tidied
from fumehood.errors import PolicyError

SCRIPTS = "/.fumehood-script"  # holds a here-document that starts with #!
NOT_DONE = {
    "CMD": "a sandbox runs the command that you give it",
    "ENTRYPOINT": "a sandbox runs the command that you give it",
    "EXPOSE": "network.publish opens a port",
    "HEALTHCHECK": "nothing checks a sandbox's health",
    "VOLUME": "filesystem.write or a snapshot keeps files",
    "STOPSIGNAL": "a sandbox is stopped with SIGTERM",
}
MOUNT_OPTIONS = {
    "bind": {"from", "source", "src", "rw", "readwrite", "ro", "readonly"},
    "cache": {"id", "sharing", "mode", "uid", "gid", "rw", "readwrite", "ro", "readonly"},
    "tmpfs": {"size"},
}
TARGETS = ("target", "dst", "destination")
AS_A_SERVICE = "remove it, and make the server a service of the policy: the gateway adds the credential"


def translate(
    stages: Stages, images: Mapping[str, Base], shells: Mapping[str, tuple[str, ...]]
) -> dict[int, "Translation"]:
    """The stages that are needed, in the order to build them. `shells` has the images' own SHELL."""
    done: dict[int, Translation] = {}
    for number, parent in sorted(stages.parents.items()):
        if isinstance(parent, int):
            done[number] = Translation(stages, number, done[parent], done[parent].shell)
        else:
            done[number] = Translation(stages, number, images[parent], shells.get(parent) or SHELL)
    return done


class Translation:
    """One stage's steps, and the settings that it ends with."""

    def __init__(
        self, stages: Stages, number: int, parent: "Translation | Base", shell: tuple[str, ...]
    ) -> None:
        self.stages, self.number = stages, number
        self.env: dict[str, str] = {"PATH": DEFAULT_PATH} | parent.env
        self.workdir: str = parent.workdir
        self.user: str = parent.user
        self.args: dict[str, str] = {} if isinstance(parent, Base) else dict(parent.args)
        self.shell: tuple[str, ...] = shell
        self.ignored: dict[str, str] = {} if isinstance(parent, Base) else dict(parent.ignored)
        self.steps: list[Copy | Run] = []
        for instruction in stages.all[number].instructions:
            with located(f"{instruction.place}: {instruction.name}"):
                if instruction.name not in WITHOUT_EFFECT:
                    HANDLERS[instruction.name](self, instruction)
                elif instruction.text.upper() in ("NONE", "[]"):
                    self.ignored.pop(instruction.name, None)
                elif instruction.name in NOT_DONE:
                    self.ignored[instruction.name] = instruction.place

    def notes(self) -> list[str]:
        return [f"{place}: {name} is not used: {NOT_DONE[name]}." for name, place in self.ignored.items()]

    def expand(self, text: str, instruction: Instruction) -> str:
        return self.stages.counted(words.expand(text, ChainMap(self.env, self.args), instruction.escape))

    def absolute(self, path: str) -> str:
        return self.stages.counted("/" + tidied(posixpath.join(self.workdir, path)))

    def set_args(self, instruction: Instruction) -> None:
        declare(instruction, self.args, self.env, self.stages.args, self.stages.globals)

    def set_env(self, instruction: Instruction) -> None:
        found = words.split(instruction.text, instruction.escape)
        if "=" not in found[0] and found[1:]:  # the older form, whose value is the rest of the line
            pairs = [(found[0], "=", instruction.text[len(found[0]) :].lstrip())]
        else:
            pairs = [word.partition("=") for word in found]
        values = {}  # each sees the variables as they were before this line
        for written, equals, value in pairs:
            if not equals or not (name := self.expand(written, instruction)) or "=" in name:
                raise PolicyError(f"{written[:80]!r} is not NAME=value", "quote a value that has spaces")
            values[name] = self.expand(value, instruction)
            check_size(values)
        self.env |= values
        check_size(self.env)

    def set_workdir(self, instruction: Instruction) -> None:
        self.workdir = self.absolute(self.expand(instruction.text, instruction))
        self.steps.append(Copy(instruction.title, self.workdir + "/"))

    def set_user(self, instruction: Instruction) -> None:
        self.user = self.expand(instruction.text, instruction)
        if not re.fullmatch(r"([^\s:]+(:[^\s:]*)?)?", self.user):
            raise PolicyError(f"{self.user[:80]!r} is not a user", "write USER NAME[:GROUP]")

    def set_shell(self, instruction: Instruction) -> None:
        if not (shell := instruction.as_list()):
            raise PolicyError("it takes a JSON list", 'write one such as ["/bin/bash", "-c"]')
        self.shell = tuple(shell)

    def run(self, instruction: Instruction) -> None:
        network = self.expand("".join(instruction.flag("network")), instruction)
        if network not in ("", "default", "none"):
            remedy = "remove it: a step has the policy's network"
            raise PolicyError(f"--network={network[:80]} is not supported", remedy)
        mounts = [mount for text in instruction.flag("mount") for mount in self.mount(text, instruction)]
        heredocs, argv = instruction.heredocs, instruction.as_list()
        if argv == []:
            raise PolicyError("the command is empty", "remove the line")
        if argv is None:
            script = instruction.text
            if len(heredocs) != 1 or "".join(script.split()) != heredocs[0].word:
                script += "".join(f"\n{heredoc.lines}{heredoc.name}" for heredoc in heredocs)
            elif (script := heredocs[0].text).startswith("#!"):
                mounts.append(Copy(instruction.title, SCRIPTS + "/", texts=(("run", script),), mode="755"))
                script = f"{SCRIPTS}/run"
            argv = [*self.shell, script]
        env, workdir = self.args | self.env, self.absolute(".")
        self.steps.append(
            Run(instruction.title, tuple(argv), env, workdir, self.user, tuple(mounts), network == "none")
        )

    def mount(self, text: str, instruction: Instruction) -> list[Copy]:
        written = options_of(text)
        options = {name: self.expand(value, instruction) for name, value in written.items()}
        if (kind := options.pop("type", "bind")) not in MOUNT_OPTIONS:
            remedy = AS_A_SERVICE if kind in ("secret", "ssh") else "write bind, cache or tmpfs"
            raise PolicyError(f"--mount=type={kind[:80]} is not supported", remedy)
        if unknown := options.keys() - MOUNT_OPTIONS[kind] - set(TARGETS):
            problem = f"{min(unknown)[:80]!r} is not supported in --mount=type={kind}"
            raise PolicyError(problem, f"remove it; {ELSEWHERE}")
        target = next((options[name] for name in TARGETS if name in options), "")
        if not target or (target := self.absolute(target)) == "/":
            raise PolicyError("--mount needs a target other than /", "add target=PATH")
        if kind == "cache":  # an ordinary folder, so that a later step finds what this one left in it
            self.steps.append(Copy(instruction.title, target + "/"))
            return []
        if kind == "tmpfs":
            return [Copy(instruction.title, target + "/")]
        source = options.get("source") or options.get("src") or "."
        origin = self.stages.origin(written["from"], self.number) if written.get("from") else None
        return [Copy(instruction.title, target, (source,), origin=origin)]

    def copy(self, instruction: Instruction) -> None:
        """`--chown` needs no work: every file of a root belongs to whichever user the sandbox has."""
        *written, last = instruction.as_list() or instruction.text.split()
        if not written or last.startswith("<<"):
            raise PolicyError(
                "it needs a source and a destination", f"write {instruction.name} SOURCE TARGET"
            )
        inline = {heredoc.word for heredoc in instruction.heredocs}
        sources = tuple(self.expand(word, instruction) for word in written if word not in inline)
        for source in sources:
            if instruction.name == "ADD" and re.match(r"[a-z+]+://|git@[^/]+:", source):
                raise PolicyError("a URL is not supported", "fetch it in a RUN, with curl or git")
            if not source:
                raise PolicyError("a source is empty", "give its variable a value, or write . for everything")
        variables, texts = self.args | self.env, []
        for heredoc in instruction.heredocs:
            if "/" in heredoc.name or heredoc.name in ("", ".", ".."):
                raise PolicyError(f"{heredoc.name[:80]!r} cannot name a file", "write <<EOF")
            text = (
                words.expand(heredoc.text, variables, has_quotes=False) if heredoc.expands else heredoc.text
            )
            texts.append((heredoc.name, self.stages.counted(text)))
        target = self.expand(last, instruction)
        is_folder = posixpath.basename(target) in ("", ".", "..") or len(written) > 1
        origins = [self.stages.origin(name, self.number) for name in instruction.flag("from")]
        step = Copy(
            instruction.title,
            self.absolute(target) + "/" * is_folder,
            sources,
            tuple(texts),
            origin=origins[0] if origins else None,
            mode=modes.checked(self.expand("".join(instruction.flag("chmod")), instruction)),
            excludes=tuple(self.expand(pattern, instruction) for pattern in instruction.flag("exclude")),
            keeps_parents=switch(instruction, "parents", default=False),
            unpacks=switch(instruction, "unpack", default=instruction.name == "ADD"),
        )
        self.steps.append(step)


def switch(instruction: Instruction, name: str, default: bool) -> bool:
    values = [value.lower() for value in instruction.flag(name)]
    if values and values[0] not in ("", "true", "false"):
        raise PolicyError(f"--{name} is true or false", f"write --{name}, or --{name}=false")
    return values[0] != "false" if values else default


HANDLERS: dict[str, Callable[[Translation, Instruction], None]] = {
    "ARG": Translation.set_args,
    "ENV": Translation.set_env,
    "WORKDIR": Translation.set_workdir,
    "USER": Translation.set_user,
    "SHELL": Translation.set_shell,
    "RUN": Translation.run,
    "COPY": Translation.copy,
    "ADD": Translation.copy,
}
