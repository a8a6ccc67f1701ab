"""Gives a sandbox private copies of the files that the host runs, and of git's config files."""

import os
import stat

from msgspec.structs import replace

from fumehood.ipc.plan import CONFIGS, IN_INFO, Mount
from fumehood.planner import controls
from fumehood.planner.masks import Masks
from fumehood.planner.project import MAX_SHADOW_BYTES, MAX_SHADOW_FILES, ProjectDraft
from fumehood.workspace.files.host import Trace, parent, within
from fumehood.workspace.git import discovery
from fumehood.workspace.git.tracked import is_as_tracked
from fumehood.workspace.sensitive import host_run

SAMPLES = r".*\.sample"
INFO_FILES = "exclude|sparse-checkout|refs"


class HostRunGuard:
    """Without `masks`, as at the Landlock level, the files cannot be guarded, and changes are reported."""

    def __init__(self, project: ProjectDraft, masks: Masks | None) -> None:
        self.project, self.masks = project, masks
        self.draft, self.host, self.layout = project.draft, project.host, project.layout
        self._git_dirs = set(project.git_dirs)
        self.lifting = self.draft.opened - {self.draft.inside, *project.tops, *project.git_dirs}

    def add(self) -> None:
        project = self.project
        if self.masks:
            self._add_configs(self.masks)
        else:
            project.unguarded += filter(self.host.lstat, project.rewrites)
        todo, seen = sorted(self._controls().items()), set()
        for path, why in todo:
            found = self.host.trace(path)
            real = found.real if found.mode or not found.links else os.path.realpath(path)
            project.links.update(found.links)
            if self.masks:
                pinned = [link for link in found.links if not self.draft.is_staged(link)]
                self.masks.add("protect", Trace(real, tuple(pinned), 0), why)
            if path.endswith("/.git") and found.is_dir:
                continue
            if found.links:
                project.named[real] = why
            if not found.mode and self._is_lifted(path):
                project.unguarded.append(path)
            elif found.mode and real not in seen:
                seen.add(real)
                todo += [
                    (link, why) for link in (controls.linked_from(self.host, real) if found.is_dir else ())
                ]
                self._guard(found, why)

    def _controls(self) -> dict[str, str]:
        """Each path that the host runs, present or not, with the reason. Git's config files are apart."""
        paths = self.project.found.paths | self.project.named
        for folder in self.project.git_dirs:
            names = (*host_run.IN_A_GIT_FOLDER, *["gitdir"] * parent(folder).endswith("/worktrees"))
            paths |= dict.fromkeys((f"{folder}/{name}" for name in names), host_run.GIT)
        return paths | dict.fromkeys((f"{top}/.git" for top in self.project.tops), host_run.GIT)

    def _guard(self, found: Trace, why: str) -> None:
        path, masks = found.real, self.masks
        if not self.layout.writable(path) or self.draft.is_staged(path) or (masks and masks.kind_at(path)):
            return
        if masks is None or self._is_lifted(path):
            self.project.unguarded.append(path)
            return
        files = controls.files_in(self.host, path, MAX_SHADOW_FILES) if found.is_dir else self._alone(found)
        is_readable = all(os.path.islink(file) or os.access(file, os.R_OK) for file in files or ())
        if files is None or sum(files.values()) > MAX_SHADOW_BYTES or not is_readable:
            masks.add("protect", found, why)  # it cannot be copied
        elif path.endswith(("/commondir", "/gitdir")) or within(self.draft.inside, path):
            masks.add("protect", found, why)
        elif not found.is_dir:
            self.project.shadow(masks, found, why, "file")
        elif self._holds_a_mount(masks, path):
            for file in files:
                self._guard(self.host.trace(file), why)
        else:
            self.project.shadow(masks, found, why, "folder", **self._samples(path))

    def _alone(self, found: Trace) -> dict[str, int] | None:
        status = self.host.lstat(found.real)
        return {found.real: status.st_size} if status and stat.S_ISREG(found.mode) else None

    def _samples(self, folder: str) -> dict[str, object]:
        """Git's sample hooks. With many submodules, they would be most of what is copied."""
        git_dir, name = os.path.split(folder)
        if name != "hooks" or git_dir not in self._git_dirs:
            return {}
        if "/.git/" not in git_dir + "/":  # a bare repository, whose files may be tracked
            return {"harmless": SAMPLES}
        return {
            "left_out": SAMPLES,
            "has_samples": git_dir in discovery.folders_of(self.host, self.draft.top),
        }

    def _is_lifted(self, path: str) -> bool:
        """Whether a write entry names the path, or the tool's folder that it is in."""
        return any(
            within(path, entry) and (entry == path or host_run.reason(entry) or entry.endswith("/hooks"))
            for entry in self.lifting
        )

    def _holds_a_mount(self, masks: Masks, folder: str) -> bool:
        """Whether a copy of the folder would cover another mount."""
        inner = () if parent(folder) in self._git_dirs else self.project.git_dirs
        return masks.any_beneath(folder) or any(
            within(p, folder) for p in (*self.lifting, *self.layout.mounts, *inner)
        )

    def _add_configs(self, masks: Masks) -> None:
        project = self.project
        found = {path: self.host.trace(path) for path in project.rewrites}
        files = {path: file for path, file in found.items() if stat.S_ISREG(file.mode)}
        tracked = project.indexes.tracked(file.real for file in files.values())  # of a test's bare repository
        project.links.update(link for file in found.values() for link in file.links)
        for path, file in files.items():
            if file.real in tracked and is_as_tracked(file.real, tracked[file.real]):
                project.named[path] = host_run.GIT
            elif file.real in self.draft.opened:
                project.unguarded.append(file.real)
            elif file.real not in project.revealed and masks.kind_at(file.real) in ("", "protect"):
                project.shadow(masks, file, host_run.GIT, "config", rewrites=project.rewrites[path])
        for folder in project.git_dirs:
            self._add_info(masks, folder)
        if any(s.kind == "config" and s.is_writable and not s.is_in_info for s in project.shadows.values()):
            self.layout.mounts[CONFIGS] = Mount("private", CONFIGS, why="git's settings, less credentials")

    def _add_info(self, masks: Masks, git_dir: str) -> None:
        """Shadows `info`, to hold the lines on hidden files and the config. `cp -r` then copies that too."""
        project, path = self.project, f"{git_dir}/info"
        found, lines = self.host.trace(path), project.added.get(git_dir, {})
        config = project.shadows.get(f"{git_dir}/config")
        if lines and not self.host.lstat(path):
            found = Trace(path, (), stat.S_IFDIR)  # made at the start
        is_needed = lines or (config and config.is_writable and "/.git/" in git_dir + "/")
        is_free = masks.kind_at(path) in ("", "protect") and not masks.any_beneath(path)
        if is_needed and found.is_dir and not found.links and is_free:
            details = {"harmless": INFO_FILES, "left_out": rf"\{IN_INFO}(\.lock)?", "added": lines}
            project.shadow(masks, found, host_run.GIT, "folder", **details)
            if config and config.is_writable and project.shadows[path].is_writable:
                project.shadows[config.path] = replace(config, is_in_info=True)
