"""Packages that a command lacked: those above its workspace, and those of the caller's own index."""

import os
import re
from collections.abc import Iterator

from fumehood.api.hints.arguments import Arguments
from fumehood.api.hints.inquiry import Hint, Inquiry
from fumehood.workspace.files.host import parent, within
from fumehood.workspace.git import discovery

# Each folder, and what a command says when it lacks that.
COMPLAINTS = {
    "node_modules": r"node_modules|not.found|(?:can ?not|can't|could not|failed to) (?:find|resolve|load)",
    ".venv": r"\.venv|not found|no module named|ImportError|: No such file or directory$",
}
# Each preset, the programs that it is for, and the variables that choose their index.
INDEXES = {
    "pip": (r"pip[\d.]*", r"PIP_(?:EXTRA_)?INDEX_URL"),
    "npm": (r"npm|npx|pnpm|yarn", r"(?i)npm_config_registry"),
    "cargo": (r"cargo", r"CARGO_REGISTRIES_\w+_INDEX"),
}


def above_workspace(inquiry: Inquiry, lines: list[str]) -> Iterator[Hint]:
    """A monorepo keeps its dependencies above its packages, untracked, so they do not show inside."""
    said, folder = "\n".join(lines), inquiry.plan.workspace
    names = [name for name, words in COMPLAINTS.items() if re.search(words, said, re.I | re.M)]
    top = discovery.repository_top(folder) if names and inquiry.plan.mode != "ephemeral" else ""
    while top and folder != top and within(folder, top):
        folder = parent(folder)
        for path in (f"{folder}/{name}" for name in names):
            if os.path.isdir(path) and not inquiry.has(path):
                remedy = inquiry.refusals.remedy_for(path, writing=False)
                yield Hint(f"{path} does not show inside", remedy, inquiry.caution(path), path)


def withheld_index(inquiry: Inquiry, arguments: Arguments) -> Iterator[Hint]:
    """After a refused connection, whose own remedy would allow the tool's default index."""
    words = [os.path.basename(word) for word in (*arguments.programs, *arguments.read)]
    has_preset = "apt" in inquiry.policy.network.from_image
    if inquiry.plan.image and {"apt", "apt-get"} & {*words} and not has_preset:
        yield Hint(
            "apt needs its archives",
            'add include = ["preset:apt"] to the policy for the usual ones, and --allow HOST for any other',
        )
    for preset, (programs, variables) in INDEXES.items():
        is_index = re.compile(variables).fullmatch
        if any(re.fullmatch(programs, word) for word in words) and not any(map(is_index, inquiry.inside)):
            for name in sorted(filter(inquiry.outside.get, filter(is_index, inquiry.outside)))[:1]:
                yield Hint(
                    f"{name} was not passed to the sandbox, so {preset} did not use your index",
                    f'add include = ["preset:{preset}"] to the policy, rather than allow the default index',
                )
