"""The `${...}` variables of a devcontainer.json. The host's are seen only as the policy gives them."""

import copy
import hashlib
import os
import re
from collections.abc import Mapping

from fumehood.errors import PolicyError
from fumehood.policy.reader import shown
from fumehood.policy.schema import Env

MAX_VALUE = 100_000  # characters; the kernel takes 128KiB for one argument or variable
VARIABLE = re.compile(r"\$\{([^${}]*+)\}")
LOCAL = ("localEnv", "env")


class Variables:
    def __init__(self, workspace: str, file: str, env: Env, environ: Mapping[str, str]) -> None:
        self.stated = env.set
        self.passed = {name: environ.get(name) for name in env.passed if name not in env.set}
        self.is_blind = False
        self.fixed = {"devcontainerId": hashlib.sha256(os.fsencode(f"{workspace}\0{file}")).hexdigest()[:52]}
        self.set_folder("local", workspace)
        self.set_folder("container", workspace)

    def set_folder(self, side: str, path: str) -> None:
        self.fixed[f"{side}WorkspaceFolder"] = path
        self.fixed[f"{side}WorkspaceFolderBasename"] = os.path.basename(path)

    def expand(self, text: str, container: Mapping[str, str] | None = None, is_cached: bool = False) -> str:
        """In one pass, so a value is never read for variables. Any other `${...}` is left for a shell.

        What `is_cached` reaches a layer or a registry, so it gets no passed variable, which may be a secret.
        """
        size = len(text)

        def replacement(found: re.Match[str]) -> str:
            nonlocal size
            kind, _, rest = found[1].partition(":")
            name, has_default, default = rest.partition(":")
            if kind in LOCAL and name:
                value = self.local(name, default if has_default else None, is_cached)
            elif kind == "containerEnv" and name:
                if container is None:
                    raise PolicyError("${containerEnv:...} has no value before there is an image")
                value = container.get(name, default)
            else:
                value = self.fixed.get(found[1], found[0])
            if (size := size + len(value) - len(found[0])) > MAX_VALUE:
                raise PolicyError(f"is longer than {MAX_VALUE:,} characters with its variables")
            return value

        return VARIABLE.sub(replacement, text)

    def local(self, name: str, default: str | None, is_cached: bool) -> str:
        word = name if re.fullmatch(r"\w{1,100}", name, re.ASCII) else "NAME"
        if name in self.stated and not is_secret(name, self.stated[name]):
            return self.stated[name]
        if name in self.stated or name in self.passed:
            if is_cached:
                raise PolicyError(
                    f"would store or send the variable {shown(name)}, which may be a secret",
                    f"if it is none, state it with --env {word}=VALUE" * (name in self.passed),
                )
            value = None if self.is_blind else self.stated.get(name, self.passed.get(name))
            return (default or "") if value is None else value
        if default is None:
            remedy = f"give it with --env {word}=VALUE" + (
                "" if is_cached else f", or pass it with --env {word}"
            )
            raise PolicyError(f"reads the host's variable {shown(name)}", remedy)
        return default

    def without_passed(self) -> "Variables":
        """As if the host had none of them, and the policy stated no secret."""
        blind = copy.copy(self)
        blind.is_blind = True
        return blind


def is_secret(name: str, value: str) -> bool:
    from fumehood.evidence.inspection.privileges import SECRET_NAME
    from fumehood.workspace.sensitive.secret_files import looks_secret

    return bool(value and SECRET_NAME.search(name.upper())) or looks_secret(value)
