"""srt's `filesystem`, as grants and masks. The planner is asked what each would do on this machine."""

import os
import re
from collections.abc import Iterator
from typing import Any

from fumehood.apps.adopt.srt_settings import Settings
from fumehood.apps.adopt.toml_text import policy_path
from fumehood.errors import PolicyError
from fumehood.ipc.plan import Mount
from fumehood.planner import grants
from fumehood.planner.layout import FROM_HOST
from fumehood.planner.planner import make_plan
from fumehood.policy import Policy
from fumehood.workspace.files.host import within, within_any

MAX_FOLDERS = 50_000  # in one search
# srt keeps these from being written, whatever its settings say.
BUILT_IN = (
    *(".bashrc", ".bash_profile", ".zshrc", ".zprofile", ".profile", ".gitconfig", ".gitmodules"),
    *(".ripgreprc", ".mcp.json", ".vscode", ".idea", ".claude/commands", ".claude/agents"),
)
GIT_CONTROLS = (".git/hooks", ".git/config")
WILDCARD = re.compile(r"[*?\[\]]")
# Patterns that the two read differently: `**` against other text, and all but the plainest brackets.
FOREIGN = re.compile(r"[^/]\*\*|\*\*[^/]|\[(?!\w(-?\w)*\])|\\")


class SrtFiles:
    """Paths are absolute here. `table` writes them as a policy would."""

    def __init__(self, settings: Settings, workspace: str, state: str) -> None:
        self.settings, self.state = settings, state
        self.workspace = os.path.realpath(workspace)
        self.home = os.path.realpath(grants.caller_home(os.environ))
        self.mode = "read-only"
        self.lists: dict[str, list[str]] = {"read": [], "write": [], "hide": [], "protect": []}
        try:
            self._mounts()
        except PolicyError as error:
            remedy = "run this in the project's folder: srt's relative paths start there"
            raise PolicyError(error.message, remedy) from None
        self.writable, self.reopened = self._places("allowWrite"), self._places("allowRead")
        self._grant()
        denied = [("filesystem.denyRead", entry) for entry in settings.texts("filesystem.denyRead")]
        for entry, masked in settings.credentials("credentials.files", "path"):
            denied.append(("credentials.files", entry))
            if masked:
                why = "hidden, not masked; give a service secret = { file = ... }"
                settings.dropped.append(f"credentials.files {entry}: {why}")
        for key, entry in sorted(denied, key=lambda pair: self._absolute(pair[1])):
            self._deny_read(key, entry)
        for entry in settings.texts("filesystem.denyWrite"):
            self._deny_write(entry)
        self._built_in()
        for mount in self._mounts():  # such as the git folder above the workspace
            if mount.kind == "write" and not within_any(mount.target, self.writable):
                self.lists["protect"].append(mount.target)
        self._mounts(masks=True)

    def table(self, masks: bool = True, **more: str) -> dict[str, Any]:
        keys = self.lists if masks else ("read", "write")
        lists = {key: self.lists[key] for key in keys} | {key: [path] for key, path in more.items()}
        written = {key: list(dict.fromkeys(map(self._policy_path, paths))) for key, paths in lists.items()}
        return {"mode": self.mode, **written}

    def _mounts(self, masks: bool = False, **more: str) -> list[Mount]:
        policy = Policy.from_dict({"filesystem": self.table(masks, **more)})
        return list(make_plan(policy, self.workspace, self.state).mounts)

    def _refusal(self, **more: str) -> str:
        try:
            self._mounts(False, **more)
        except PolicyError as error:
            return error.message
        return ""

    def _absolute(self, entry: str) -> str:
        entry = entry.removesuffix("/**") or "/"
        entry = self.home + entry[1:] if entry.partition("/")[0] == "~" else entry
        return "/" + os.path.normpath(os.path.join(self.workspace, entry)).lstrip("/")

    def _policy_path(self, path: str) -> str:
        if within(path, self.workspace):
            return policy_path(path, self.workspace)
        return "~" + path[len(self.home) :] if self.home != "/" and within(path, self.home) else path

    def _places(self, key: str) -> list[str]:
        places = []
        for entry in self.settings.texts(f"filesystem.{key}"):
            path = self._absolute(entry)
            if _is_pattern(entry):
                self.settings.dropped.append(f"filesystem.{key} {entry}: a grant cannot be a pattern")
            elif os.path.realpath(path) != path:
                self.settings.dropped.append(f"filesystem.{key} {entry}: a symlink; name the real path")
            else:
                places.append(path)
        return sorted(places)

    def _grant(self) -> None:
        if within_any(self.workspace, self.writable):
            self.mode = "workspace-write"
        for key, paths in (("write", self.writable), ("read", self.reopened)):
            for path in paths:
                # A needless entry is not harmless: it would lift a default, or make a part read-only.
                have = [*self.lists["write"], *self.lists[key]]
                have += [self.workspace] if key == "read" or self.mode != "read-only" else []
                if within_any(path, have):
                    continue
                is_scratch = path in ("/tmp", "/var/tmp")
                if why := "the sandbox has its own" if is_scratch else self._refusal(**{key: path}):
                    what = f"filesystem.allow{key.title()} {self._policy_path(path)}"
                    self.settings.dropped.append(f"{what}: {why}")
                else:
                    self.lists[key].append(path)

    def _deny_read(self, key: str, entry: str) -> None:
        what, path = f"{key} {entry}", self._absolute(entry)
        pattern = _is_pattern(entry)
        start = os.path.realpath(self._start(path) if pattern else path)
        if pattern and not FOREIGN.search(entry) and not self._refusal(hide=path):
            self.lists["hide"] += [path, *self._patterns_behind_symlinks(path, start)]
            if any(within(place, start) for place in self.reopened):
                self.settings.stricter.append(f"{what}: no allowRead entry reopens what it matches")
            return
        if pattern:
            why = f"the pattern cannot be used here, so all of {self._policy_path(start)} is denied"
            self.settings.dropped.append(f"{what}: {why}")
        inner = [*self.reopened, *(place for place in self.writable if place != start)]
        inner = [place for place in inner if within(place, start)]
        firm = pattern or key == "credentials.files" or (entry.endswith("/**") and start != "/")
        shown = [mount.target for mount in self._mounts() if mount.kind in FROM_HOST]
        if not firm and start in inner:
            return self.settings.dropped.append(f"{what}: allowRead reopens all of it")
        if inner and not firm and not within_any(start, shown):
            # Nothing shows the folder itself, so it is enough to deny what would show beneath it.
            why = "only what is granted beneath it exists inside; hide toolchains there that join PATH later"
            self.settings.dropped.append(f"{what}: {why}")
            for target in shown:
                if within(target, start) and not within_any(target, inner):
                    self._hide(what, target)
            return
        self._hide(what, start if pattern else path)
        if inner:
            names = ", ".join(map(self._policy_path, inner))
            self.settings.stricter.append(f"{what}: hiding wins, so this is not reopened: {names}")

    def _start(self, pattern: str) -> str:
        """The folder before the first wildcard. The names of the workspace and the home are literal."""
        base = next((top for top in (self.workspace, self.home) if within(pattern, top)), "")
        return os.path.dirname(base + WILDCARD.split(pattern[len(base) :])[0]) or "/"

    def _patterns_behind_symlinks(self, pattern: str, start: str) -> Iterator[str]:
        """srt's `**` follows symlinks to folders, and Fumehood's does not."""
        if "/**/" not in pattern:
            return
        shown = [self.workspace, *self.lists["read"], *self.lists["write"]]
        for folder, names in self._walk(start, f"symlinks that lead to {self._policy_path(pattern)}"):
            for link in filter(os.path.islink, (f"{folder}/{name}" for name in names)):
                if within_any(real := os.path.realpath(link), shown) and not within(start, real):
                    yield f"{real}/**/{pattern.partition('/**/')[2]}"

    def _walk(self, top: str, sought: str) -> Iterator[tuple[str, list[str]]]:
        for count, (folder, names, _) in enumerate(os.walk(top)):
            if count == MAX_FOLDERS:
                self.settings.wider.append(f"the search for {sought} stopped after {MAX_FOLDERS:,} folders")
                return
            yield folder, names

    def _hide(self, what: str, path: str) -> None:
        if within(self.workspace, os.path.realpath(path)) and self.mode != "ephemeral":
            self.mode = "ephemeral"
            self.settings.stricter.append(f"{what}: it covers the workspace, so an empty one is used")
        if why := self._refusal(hide=path):
            self.settings.wider.append(f"{what}: {why}")
        else:
            self.lists["hide"].append(path)

    def _deny_write(self, entry: str) -> None:
        what, path = f"filesystem.denyWrite {entry}", self._absolute(entry)
        real, why = os.path.realpath(path), self._refusal(protect=path)
        if _is_pattern(entry):
            notes = self.settings.dropped if why else self.settings.stricter
            notes.append(f"{what}: srt skips patterns on Linux; {why or 'here it applies'}")
        if not why:
            return self.lists["protect"].append(path)
        if _is_pattern(entry):
            return None
        missing = f"{what}: only what exists can be protected"
        if self.mode == "workspace-write" and within(real, self.workspace):
            self.mode = "staged"
            self.lists["protect"].append(path)
            effect = "so writes are staged, and `fumehood apply` refuses it; or create it, and convert again"
            return self.settings.stricter.append(f"{missing} while a command runs, {effect}")
        lost = [place for place in self.lists["write"] if within(real, place)]
        self.lists["write"] = [place for place in self.lists["write"] if place not in lost]
        self.lists["read"] += lost
        names = ", ".join(map(self._policy_path, lost))
        effect = f"so {names} is read-only" if lost else "and no grant covers it"
        return self.settings.dropped.append(f"{missing}, {effect}")

    def _built_in(self) -> None:
        depth = self.settings.take("mandatoryDenySearchDepth")
        if depth is not None and (type(depth) is not int or not 1 <= depth <= 10):
            raise self.settings.wrong("mandatoryDenySearchDepth", "a whole number from 1 to 10")
        whole = [self.workspace] if self.mode in ("workspace-write", "staged") else []
        writable = [*whole, *self.lists["write"]]
        for folder, names in self._walk(self.workspace, "srt's built-in names") if writable else ():
            deeper = folder[len(self.workspace) :].count("/") + 1 < (depth or 3)
            names[:] = sorted(name for name in names if deeper and name not in ("node_modules", ".git"))
            for path in (f"{folder}/{name}" for name in (*BUILT_IN, *GIT_CONTROLS)):
                shared = within_any(path, writable) or any(within(place, path) for place in writable)
                if shared and os.path.exists(path):
                    self.lists["protect"].append(path)
        paths = (f"{self.workspace}/{name}" for name in BUILT_IN)
        absent = [path for path in paths if within_any(path, writable) and not os.path.exists(path)]
        if self.mode == "staged":
            self.lists["protect"] += absent
        elif absent:
            self.settings.wider.append(
                f"srt never lets a command create {', '.join(map(self._policy_path, absent))}. Here only "
                "what exists is protected; with --mode staged, you see new files before they land"
            )


def _is_pattern(entry: str) -> bool:
    return bool(WILDCARD.search(entry.removesuffix("/**")))
