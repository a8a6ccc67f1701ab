"""What makes a version manager choose inside as it does outside: its version files and settings."""

import os
import re
import stat
from collections.abc import Mapping

from fumehood.ipc.plan import HOME
from fumehood.planner.draft import PlanDraft
from fumehood.planner.installations import ENV_MANAGERS
from fumehood.planner.toolchains import TOOLS
from fumehood.workspace.files.host import within_any
from fumehood.workspace.files.tree import ancestors

# Those that asdf and mise can be told to read as well.
COMMON = (".tool-versions", ".nvmrc", *(f".{language}-version" for language in ENV_MANAGERS.values()))
# By the variable that says that the manager is in use.
FILES = {
    **{f"{name.upper()}_ROOT": (f".{language}-version",) for name, language in ENV_MANAGERS.items()},
    "RUSTUP_HOME": ("rust-toolchain", "rust-toolchain.toml"),
    "ASDF_DATA_DIR": COMMON,
    "MISE_DATA_DIR": COMMON,
}
MAX_FILE = 16 * 1024
NOT_VERSIONS = re.compile(rb"\0|PRIVATE KEY|://[^/\s]*@")
ASDF_SETTING = re.compile(rb"(?m)^[ \t]*legacy_version_file[ \t]*=[ \t]*\w+")  # the others can be commands


def add_version_files(draft: PlanDraft, found: Mapping[str, str]) -> dict[str, str]:
    """`found` has the managers' variables. Returns more of them."""
    host, layout, caller, home = draft.host, draft.layout, draft.env, draft.homes[0]
    names = dict.fromkeys(name for variable, names in FILES.items() if variable in found for name in names)
    above = [*ancestors(draft.inside), "/"] if draft.workspace else []
    for folder in dict.fromkeys([*above, home]):
        for name in names:
            file = host.trace(f"{folder.rstrip('/')}/{name}")
            # Dotfiles are often links. Elsewhere a link could be from a run that had that folder.
            is_own = not file.links or (
                folder == home and not any(within_any(at, draft.untrusted) for at in file.links)
            )
            if not (stat.S_ISREG(file.mode) and is_own):
                continue
            if len(text := host.read(file.real)) > MAX_FILE or NOT_VERSIONS.search(text):
                layout.notes.append(
                    f"{file.real!r} holds more than versions, so it is left out. `--read` shows it."
                )
                continue
            layout.add_links_to(host, file)
            if not layout.visible(file.real):
                layout.grant(host, "read", file, "chooses a tool's version")
            if folder == home and names.keys() >= {".tool-versions"}:  # only asdf and mise look in the home
                layout.home_links[f"{HOME}/{name}"] = file.real
    env = {}
    asdfrc = os.path.join(home, caller.get("ASDF_CONFIG_FILE", ".asdfrc"))
    if "ASDF_DATA_DIR" in found and (settings := ASDF_SETTING.findall(host.read(asdfrc))):
        env["ASDF_CONFIG_FILE"] = f"{TOOLS}/asdfrc"
        layout.files[f"{TOOLS}/asdfrc"] = b"\n".join([*settings, b""])
    if "MISE_DATA_DIR" in found:
        from fumehood.planner import mise

        env |= mise.add_settings(host, layout, caller, above, draft.top, home)
    return env
