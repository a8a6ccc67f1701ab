"""Reads git's settings without running git, which could run code that they name."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from fumehood.supervisor.planning.host import Host, parent

MAX_FILES = 32  # one file and all that it includes; each is read up to host.MAX_FILE
ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}


class Settings(NamedTuple):
    values: dict[str, str]  # the last value of each key, conditional includes left out
    files: list[str]  # every file that is or may be read, missing ones too
    hook_folders: list[str]  # every core.hooksPath


@lru_cache(maxsize=32)
def parse(content: bytes) -> tuple[tuple[str, str], ...]:
    """Each (`section.subsection.key`, value) in order. Never fails: what is malformed is passed over."""
    text = os.fsdecode(content).removeprefix("\ufeff").replace("\r\n", "\n") + "\n"
    pairs, section, at = [], "", 0
    while at < len(text):
        start, char = at, text[at]
        if char.isspace():
            at += 1
        elif char == "[":
            header, at = _scan(text, at + 1, "]\n")
            name, _, subsection = header.partition(" ")
            section = f"{name.lower()}.{subsection.lstrip()}" if subsection else name.lower()
        else:
            while text[at] not in "=\n#;":
                at += 1
            key, value = text[start:at].strip().lower(), "true"
            if text[at] == "=":
                value, at = _scan(text, at + 1, "\n")
            else:
                at = text.index("\n", at)
            if key:
                pairs.append((f"{section}.{key}", value))
    return tuple(pairs)


def _scan(text: str, at: int, ends: str) -> tuple[str, int]:
    """Undo quotes and escapes up to one of `ends` or a comment. Returns the text and where to go on."""
    out: list[str] = []
    quoted, kept = False, 0
    while at < len(text):
        char, at = text[at], at + 1
        if char == "\n" or (char in ends and not quoted):
            break
        if char in "#;" and not quoted:
            at = text.index("\n", at)
            break
        if char in " \t" and not quoted:
            out += " " if out else ""
            continue
        if char == '"':
            quoted = not quoted
        elif char == "\\":
            out += ESCAPES.get(text[at], text[at])
            at += 1
        else:
            out.append(char)
        kept = len(out)
    return "".join(out[:kept]), at


def locate(value: str, folder: str, home: str) -> str:
    """The path that a setting names."""
    return home + value[1:] if value.startswith("~/") else os.path.join(folder, value)


def load(host: Host, home: str, *paths: str) -> Settings:
    settings = Settings({}, [], [])

    def read(path: str, applies: bool) -> None:
        if (
            len(settings.files) >= MAX_FILES
            or (path in settings.files and not applies)
            or settings.files.count(path) > 1
        ):
            return
        settings.files.append(path)
        for key, value in parse(host.read(path)):
            if key == "include.path" or (key.startswith("includeif.") and key.endswith(".path")):
                read(locate(value, parent(path), home), applies and key == "include.path")
            elif key == "core.hookspath" and value:
                settings.hook_folders.append(value)
            elif applies:
                settings.values[key] = value

    for path in paths:
        read(path, True)
    return settings


def global_files(home: str, caller: Mapping[str, str]) -> tuple[str, ...]:
    if (chosen := caller.get("GIT_CONFIG_GLOBAL", "")).startswith("/"):
        return (chosen,)
    folder = caller.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return (f"{folder}/git/config", f"{home}/.gitconfig")


def for_sandbox(settings: Settings, has_gateway: bool) -> bytes:
    """The sandbox's /etc/gitconfig: who commits, and none of the caller's helpers, URLs or tokens."""

    def quoted(key: str, default: str) -> str:
        value = settings.values.get(key) or default
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    text = f"[user]\n\tname = {quoted('user.name', 'Sandbox')}\n"
    text += f"\temail = {quoted('user.email', 'sandbox@fumehood.invalid')}\n"
    if settings.values.get("init.defaultbranch"):
        text += f"[init]\n\tdefaultBranch = {quoted('init.defaultbranch', '')}\n"
    if has_gateway:
        # Over HTTP/2, libcurl 7.88 loses the end of a large push if a flow-control window runs out in its
        # last 2 KB, and git then waits for ever. The gateway's windows are small, so that is common.
        text += "[http]\n\tversion = HTTP/1.1\n"
    return os.fsencode(text)
