"""Copies of mise's settings with only what chooses a version. The rest, such as `[env]`, can hold secrets."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from fumehood.planner.layout import Layout
from fumehood.planner.toolchains import TOOLS
from fumehood.workspace.files.host import Host, within

CONFIG = f"{TOOLS}/mise"
MAX_FILES = 256  # in one folder
MAX_LISTED = 4096
SETTINGS_FOLDERS = (".config/mise", ".mise", "mise")
IN_SETTINGS_FOLDER = re.compile(r"(config|mise)(\.[\w-]+)*\.(toml|lock)")
IN_ANY_FOLDER = re.compile(r"\.?mise(\.[\w-]+)*\.(toml|lock)")
SETTINGS = (
    *("idiomatic_version_file", "idiomatic_version_file_enable_tools"),
    "idiomatic_version_file_disable_tools",
    *("legacy_version_file", "legacy_version_file_disable_tools", "disable_tools", "enable_tools"),
    *("experimental", "lockfile", "asdf_compat"),
)
TOOL_OPTIONS = ("version", "path", "prefix", "ref", "os", "backend", "bin", "bin_path", "exe")
LOGIN = re.compile(r"://[^/\s]*@|://\S*\?")


def add_settings(
    host: Host, layout: Layout, caller: Mapping[str, str], above: list[str], top: str, home: str
) -> dict[str, str]:
    """`above` are the folders above the workspace. Returns the variables that lead mise to the copies.

    Up to the repository's `top`, only tracked files show, and they do as they are.
    """
    base = os.path.join(home, caller.get("XDG_CONFIG_HOME", ".config"))
    own = os.path.join(home, caller.get("MISE_CONFIG_DIR", f"{base}/mise"))
    copies = {f"{CONFIG}/{name}": f"{own}/{name}" for name in _in_settings_folder(host, own)}
    if named := caller.get("MISE_GLOBAL_CONFIG_FILE"):
        copies[f"{CONFIG}/config.toml"] = os.path.join(home, named)
    copies |= {f"/etc/mise/{name}": f"/etc/mise/{name}" for name in _in_settings_folder(host, "/etc/mise")}
    for folder, path in [(at, path) for at in above for path in _in_project(host, at.rstrip("/"))]:
        if layout.visible(path) or within(path, own) or within(path, "/etc/mise"):
            continue
        if folder != home and host.trace(path).links:  # it could be from a run that had that folder
            layout.notes.append(f"mise may choose other versions, as {path!r} is a link, and is left out.")
        else:
            copies[copy := f"{TOOLS}/mise-above/{len(copies)}"] = path
            layout.links[path] = copy
            if top and within(path, top) and ".local." in path.rpartition("/")[2]:
                layout.notes.append(
                    f"mise may choose other versions, as {path!r} does not show. `--read` shows it."
                )
    for copy, path in copies.items():
        try:
            layout.files[copy] = versions_only(host.read(path))
        except (ValueError, RecursionError):
            layout.files[copy] = (
                b"Outside the sandbox, this file is not valid TOML.\n"  # so mise fails here too
            )
    # mise's trust check protects the host from a project's hooks, which the sandbox does already.
    return {"MISE_CONFIG_DIR": CONFIG, "MISE_TRUSTED_CONFIG_PATHS": "/", "MISE_IGNORED_CONFIG_PATHS": own}


def _names(host: Host, folder: str, pattern: re.Pattern[str]) -> list[str]:
    found = host.trace(folder)
    entries = host.entries(found.real, MAX_LISTED) if found.is_dir else []
    return sorted(entry.name for entry in entries if pattern.fullmatch(entry.name))[:MAX_FILES]


def _in_settings_folder(host: Host, folder: str) -> list[str]:
    parts = _names(host, f"{folder}/conf.d", re.compile(r"[\w.-]+\.toml"))
    return [*_names(host, folder, IN_SETTINGS_FOLDER), *(f"conf.d/{name}" for name in parts)]


def _in_project(host: Host, folder: str) -> list[str]:
    paths = [
        f"{at}/{name}" for at in (folder, f"{folder}/.config") for name in _names(host, at, IN_ANY_FOLDER)
    ]
    for name in SETTINGS_FOLDERS:
        paths += [f"{folder}/{name}/{inner}" for inner in _in_settings_folder(host, f"{folder}/{name}")]
    return paths


def versions_only(content: bytes) -> bytes:
    document = tomllib.loads(content.decode())
    tables = {name: table for name, table in document.items() if isinstance(table, dict)}
    kept: dict[str, dict[str, Any]] = {
        name: tables[name] for name in ("alias", "tool_alias") if name in tables
    }
    kept["tools"] = {name: _tool(value) for name, value in tables.get("tools", {}).items()}
    kept["settings"] = {name: value for name, value in tables.get("settings", {}).items() if name in SETTINGS}
    lines = []
    for name, table in kept.items():
        pairs = [f"{_toml(key)} = {_toml(value)}\n" for key, value in table.items()]
        lines += [f"[{name}]\n"] * bool(pairs) + [pair for pair in pairs if not LOGIN.search(pair)]
    return "".join(lines).encode()


def _tool(value: Any) -> Any:
    if isinstance(value, list):
        return [_tool(item) for item in value]
    return {key: value[key] for key in TOOL_OPTIONS if key in value} if isinstance(value, dict) else value


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str, allow_nan=False).replace("\x7f", "\\u007f")
