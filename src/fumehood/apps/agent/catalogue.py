"""Where profiles are found: in the user's config folder, in the package, or at a path."""

import os
import re
from typing import Any, NamedTuple

from fumehood.apps.agent.profile import NAME, Profile, read_profile
from fumehood.errors import PolicyError
from fumehood.planner.grants import config_folder
from fumehood.policy.document import Document, Part
from fumehood.policy.reader import Key, did_you_mean, shown
from fumehood.workspace.files.host import list_names

SHIPPED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "profiles")


class Agent(NamedTuple):
    name: str
    document: Document
    profile: Profile

    @property
    def title(self) -> str:
        return self.profile.title or self.name

    @property
    def is_shipped(self) -> bool:
        return os.path.dirname(self.document.path) == SHIPPED

    def place(self, key: str) -> str:
        """For the start of an error's message."""
        return self.document.locate(()) + key

    def policy_part(self, data: dict[str, Any], key: str) -> Part:
        def locate(inner: Key) -> str:
            return self.document.locate(inner) + key + ("." if inner else ": ")

        return Part(data, locate, os.path.dirname(self.document.path))


def own_folder() -> str:
    return f"{config_folder(os.environ)}/agents"


def profile_paths() -> dict[str, str]:
    """By name. The user's own replace the shipped ones."""
    return {
        name.removesuffix(".toml"): f"{folder}/{name}"
        for folder in filter(os.path.isdir, (SHIPPED, own_folder()))
        for name in list_names(folder)
        if re.fullmatch(rf"{NAME}\.toml", name, re.ASCII)
    }


def load_agent(given: str) -> Agent:
    """A bare name never means a file in the current folder."""
    if "/" in given or given.endswith(".toml"):
        path, name = given, os.path.splitext(os.path.basename(given))[0]
        if not os.path.lexists(path):
            raise PolicyError(f"no such profile: {path!r}", "check the path, or see `fumehood agent`")
    elif given in (paths := profile_paths()):
        path, name = paths[given], given
    else:
        remedy = f"choose from: {', '.join(sorted(paths))}; or write a profile in {own_folder()}"
        raise PolicyError(f"no agent is named {shown(given)}{did_you_mean(given, paths)}", remedy)
    document = Document(path)
    return Agent(name, document, read_profile(document))
