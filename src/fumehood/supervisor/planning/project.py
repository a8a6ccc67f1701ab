"""Plans the defaults for the project's own files: its secrets, what the host runs, and git's settings."""

import os
import re
import stat
from typing import TYPE_CHECKING

from fumehood.supervisor.plan import CONFIGS, Mount, Project, Repository, Shadow, StandIn
from fumehood.supervisor.planning import controls, git, git_guard, git_settings, secrets
from fumehood.supervisor.planning.git_settings import Carrier, Loaded
from fumehood.supervisor.planning.host import Trace, parent, within, within_any
from fumehood.supervisor.planning.masks import Masks
from fumehood.workspace import gitconfig, gitkeys, host_run, secret_files
from fumehood.workspace.tracked import Tracked

if TYPE_CHECKING:
    from fumehood.supervisor.planning.draft import Draft

# A folder is copied at each start. A larger one is read-only instead.
MAX_SHADOW_FILES, MAX_SHADOW_BYTES = 5000, 64 << 20
SAMPLES = r".*\.sample"
INFO_FILES = "exclude|sparse-checkout|refs"
SECRET = "holds "  # how the reason for a default stand-in starts
CLOSED = "cannot be searched for secrets"


class ProjectDraft:
    def __init__(self, draft: "Draft", git_dirs: list[str], user: Loaded, carrier: Carrier) -> None:
        self.draft, self.host, self.layout = draft, draft.host, draft.layout
        self.user, self.carrier, self.state = user, carrier, draft.state.real
        tops = [top for top in draft.tops if self.layout.visible(top) and self.host.lstat(f"{top}/.git")]
        roots = {*tops, *filter(self.layout.visible, git_dirs), *[draft.inside] * bool(draft.workspace)}
        project = self.host.trace(draft.start()).real if draft.given is not None else ""
        for grant in draft.named.values():  # any other folder was granted for what it holds
            is_ours = project and not within(draft.homes[0], project) and within(grant.real, project)
            if grant.is_dir and (is_ours or self.host.lstat(f"{grant.real}/.git")):
                roots.add(grant.real)
        self.roots = sorted(root for root in roots if not within_any(parent(root), roots))
        self.found = controls.by_name(self.host, self.roots, self.state)
        self.git_dirs = list(filter(self.layout.visible, dict.fromkeys([*git_dirs, *self.found.git_dirs])))
        self.tops = list(dict.fromkeys([*draft.tops, *self.found.tops]))
        repositories = (git.repository_at(self.host, top) for top in self.tops)
        self.repositories = [found for found in repositories if found and found.common_dir in self.git_dirs]
        self.indexes = secrets.Indexes(
            self.host, self.repositories, draft.untrusted, draft.env.get("PATH", "")
        )
        self.stand_ins: dict[str, StandIn] = {}
        self.shadows: dict[str, Shadow] = {}
        self.secrets: list[str] = []
        self.named: dict[str, str] = {}
        self.links: set[str] = set()
        self.unguarded: list[str] = []
        self.hidden_tracked: list[str] = []
        self.rewrites: dict[str, dict[str, tuple[str, str]]] = {}

    def add_settings(self) -> None:
        """Before the masks, since it can add grants."""
        host, home = self.host, self.draft.home
        self.named |= dict.fromkeys(self.user.files, host_run.GIT)
        loaded = list(self.user.settings) if self.git_dirs else []
        for folder in self.git_dirs:
            for path in (f"{folder}/{name}" for name in host_run.CONFIGS):
                self.rewrites[path] = self.carrier.rewrites(path)
                loaded += gitconfig.parse(host.read(path))
            self.carrier.add_hooks(f"{folder}/hooks", is_whole=False)
            for path in controls.by_setting(host, folder, home, self.user):
                self.named[os.path.normpath(path)] = host_run.GIT
                if (
                    (top := self.draft.top)
                    and within(host.trace(path).real, top)
                    and host.trace(path).real != top
                ):
                    self.carrier.add_hooks(path, is_whole=True)  # such as husky's, which git does not track
        if self.draft.kind == "write" and any(
            s.key in gitkeys.SIGNS and s.value.lower() in ("true", "yes", "on", "1") for s in loaded
        ):
            self.layout.notes.append("Commits and tags are not signed inside: your key stays outside.")

    def find_secrets(self) -> dict[str, tuple[Trace, str, bytes]]:
        host, draft = self.host, self.draft
        found: dict[str, tuple[Trace, str, bytes]] = {}
        for root in self.roots:
            paths = controls.search(host, root, self.state).paths
            found |= secrets.candidates(host, root, paths, draft.inside) if root not in self.git_dirs else {}
        for path, (file, why) in self._named_by_settings().items():
            found[path] = file, why, f"# {secret_files.note(os.path.relpath(path, draft.inside))}\n".encode()
        revealed = {grant.real for grant in draft.named.values()}
        found = {p: it for p, it in found.items() if p not in revealed and self._is_granted(p)}
        entries = self.indexes.tracked(found)
        return {
            p: it for p, it in found.items() if not secrets.is_public(host, self.state, p, entries.get(p))
        }

    def _named_by_settings(self) -> dict[str, tuple[Trace, str]]:
        """Included files with a credential, and the files in which git stores or finds one."""
        found: dict[str, tuple[Trace, str]] = {}
        for folder in self.git_dirs:
            own = [f"{folder}/{name}" for name in host_run.CONFIGS]
            loaded = git_settings.load(self.host, self.draft.home, *own)
            paths = [path for path in loaded.files[len(own) :] if self._has_credentials(path)]
            for key, value, _ in loaded.settings:
                store = re.search(r"--file[= ]\"?([^\s\"]+)", value) if key.endswith(".helper") else None
                if store or re.fullmatch(r"http\.(.*\.)?(cookiefile|sslkey)", key):
                    top = git.named_worktree(self.host, folder) or folder
                    paths.append(git_settings.locate(store[1] if store else value, top, self.draft.home))
            files = (self.host.trace(path) for path in paths)
            found |= {file.real: (file, "git's credentials") for file in files if stat.S_ISREG(file.mode)}
        return found

    def _has_credentials(self, path: str) -> bool:
        return gitkeys.withholds(b"", gitconfig.parse(self.host.read(path)))

    def _is_granted(self, path: str) -> bool:
        mount = self.layout.under(path)
        return mount is not None and mount.kind in ("read", "write")

    def hide_secrets(self, masks: Masks) -> None:
        for folder in self.found.closed:  # a run could open it again
            masks.add("hide", self.host.trace(folder), CLOSED)
        if self.found.closed:
            names = secrets.listed(self.found.closed, self.draft.inside)
            self.layout.notes.append(f"Hidden, since they {CLOSED}: {names}. `chmod u+rx` lifts that.")
        for path, (file, why, content) in self.find_secrets().items():
            if masks.kind_at(path) != "hide":
                masks.add("stand_in", file, SECRET + why)
                self.stand_ins[path] = secrets.stand_in(path, content, None)
                self.secrets.append(path)
        if self.secrets:
            names = secrets.listed(self.secrets, self.draft.inside)
            self.layout.notes.append(f"Secrets are hidden in {names}. `--read FILE` shows one.")
        masks.cover_hard_links()
        self._keep_from_git(masks)

    def _keep_from_git(self, masks: Masks) -> None:
        hidden = {
            m.target: m
            for m in masks.wanted()
            if m.kind in ("hide", "stand_in") and self.layout.shows(m.target)
        }
        self._stand_in_for_tracked(masks, hidden)
        added: dict[str, dict[str, bytes]] = {}
        for repository, paths in self.indexes.by_repository(sorted(hidden)).items():
            lines = added.setdefault(f"{repository.common_dir}/info", {})
            for name, text in secrets.git_lines(repository.top, paths).items():
                lines[name] = lines.get(name, b"") + text
        for path, lines in added.items():
            found = self.host.trace(path)
            if masks.kind_at(path) in ("", "protect") and (found.is_dir or not self.host.lstat(path)):
                found = found if found.is_dir else Trace(path, (), stat.S_IFDIR)  # made at the start
                self._shadow(masks, found, host_run.GIT, "folder", harmless=INFO_FILES, added=lines)

    def _stand_in_for_tracked(self, masks: Masks, hidden: dict[str, Mount]) -> None:
        """Git has to open each tracked file, so what lies in the place of a hidden one must be readable."""
        groups: dict[str, dict[str, Tracked]] = {}
        for path, entry in self.indexes.tracked(hidden).items():
            masked = path
            while masked != "/" and masked not in hidden:
                masked = parent(masked)
            if masked in hidden and hidden[masked].is_dir == (masked != path) and path.isprintable():
                groups.setdefault(masked, {})[path] = entry
        for masked, entries in groups.items():
            if len(entries) > MAX_SHADOW_FILES:
                self.layout.notes.append(f"{masked!r} hides too many tracked files for `git add -A` to work.")
                continue
            masks.replace(Mount("stand_in", masked, "", hidden[masked].is_dir, hidden[masked].why))
            for path, entry in entries.items():
                content = (
                    self.stand_ins[path].content if path in self.stand_ins else b"# Hidden by Fumehood.\n"
                )
                self.stand_ins[path] = secrets.stand_in(path, content, entry)
                self.hidden_tracked.append(path)

    def controls(self) -> dict[str, str]:
        """All that the host runs, present or not, but for git's config files."""
        paths = dict(self.found.paths) | self.named
        for folder in self.git_dirs:
            names = (*host_run.IN_A_GIT_FOLDER, *["gitdir"] * parent(folder).endswith("/worktrees"))
            paths |= dict.fromkeys((f"{folder}/{name}" for name in names), host_run.GIT)
        return paths | dict.fromkeys((f"{top}/.git" for top in self.tops), host_run.GIT)

    def guard_controls(self, masks: Masks | None) -> None:
        """Without masks, as at the Landlock level, what is there can only be reported when it changes."""
        if masks:
            self._shadow_configs(masks)
        else:
            self.unguarded += filter(self.host.lstat, self.rewrites)
        todo, seen = sorted(self.controls().items()), set()
        for path, why in todo:
            found = self.host.trace(path)
            real = found.real if found.mode or not found.links else os.path.realpath(path)
            self.links.update(found.links)
            if masks:
                pinned = [link for link in found.links if not self.draft.is_staged(link)]
                masks.add("protect", Trace(real, tuple(pinned), 0), why)
            if found.links:
                self.named[real] = why
            if path.endswith("/.git") and found.is_dir:
                self.named.pop(real, None)
            elif not found.mode and self._is_lifted(path):
                self.unguarded.append(path)
            elif found.mode and real not in seen:
                seen.add(real)
                todo += (
                    [(link, why) for link in controls.linked_from(self.host, real)] if found.is_dir else []
                )
                self._guard(masks, found, why)

    def _guard(self, masks: Masks | None, found: Trace, why: str) -> None:
        path = found.real
        if not self.layout.writable(path) or self.draft.is_staged(path) or (masks and masks.kind_at(path)):
            return
        if masks is None or self._is_lifted(path):
            self.unguarded.append(path)
        elif path.endswith(("/.git", "/commondir", "/gitdir")) or not (
            found.is_dir or stat.S_ISREG(found.mode)
        ):
            masks.add("protect", found, why)  # nothing honest changes a pointer
        elif within(self.draft.inside, path):
            masks.add("protect", found, why)
        elif not found.is_dir:
            self._shadow(masks, found, why, "file")
        else:
            files = controls.files_in(self.host, path, MAX_SHADOW_FILES)
            if files is None or sum(files.values()) > MAX_SHADOW_BYTES:
                masks.add("protect", found, f"{why}; too large to copy")
            elif masks.any_beneath(path) or self._holds_a_grant(path):  # whose mount a copy would cover
                for file in files:
                    self._guard(masks, self.host.trace(file), why)
            else:
                self._shadow(masks, found, why, "folder", **self._samples(path))

    def _samples(self, folder: str) -> dict[str, object]:
        """Git's sample hooks. With many submodules, they would be most of what is copied."""
        git_dir, name = os.path.split(folder)
        if name != "hooks" or git_dir not in self.git_dirs:
            return {}
        if "/.git/" not in git_dir + "/":  # a bare repository, whose files may be tracked
            return {"harmless": SAMPLES}
        return {"left_out": SAMPLES, "has_samples": git_dir in git.folders_of(self.host, self.draft.top)}

    def _is_lifted(self, path: str) -> bool:
        """By a write entry that names it, or the tool's folder that it is in."""
        return any(
            within(path, entry) and (entry == path or host_run.reason(entry) or entry.endswith("/hooks"))
            for entry in self.draft.opened - {self.draft.inside, *self.tops, *self.git_dirs}
        )

    def _holds_a_grant(self, folder: str) -> bool:
        return any(within(path, folder) for path in (*self.draft.opened, *self.layout.mounts, *self.git_dirs))

    def _shadow_configs(self, masks: Masks) -> None:
        found = {path: self.host.trace(path) for path in self.rewrites}
        files = {path: file for path, file in found.items() if stat.S_ISREG(file.mode)}
        tracked = self.indexes.tracked(file.real for file in files.values())  # of a test's bare repository
        revealed = {grant.real for grant in self.draft.named.values()}
        for path, file in found.items():
            self.links.update(file.links)
            if path not in files or file.real in tracked:
                self.named[path] = host_run.GIT if path in files else self.named.pop(path, "")
            elif file.real in self.draft.opened:
                self.unguarded.append(file.real)
            elif file.real not in revealed and masks.kind_at(file.real) in ("", "protect"):
                self._shadow(masks, file, host_run.GIT, "config", rewrites=self.rewrites[path])
        self.named = {path: why for path, why in self.named.items() if why}

    def _shadow(self, masks: Masks, found: Trace, why: str, kind: str, **details: object) -> None:
        if not self.layout.visible(found.real):
            return
        is_writable = self.layout.writable(found.real) and not masks.kind_at(found.real)
        self.shadows[found.real] = Shadow(kind, found.real, is_writable, **details)  # type: ignore[arg-type]
        masks.add("shadow" if is_writable else "stand_in", found, why)
        if is_writable and kind == "config":
            self.layout.mounts[CONFIGS] = Mount("private", CONFIGS, why="git's settings, less credentials")

    def finish(self, around: Repository | None, has_masks: bool) -> Project:
        draft, layout = self.draft, self.layout
        live = [root for root in self.roots if layout.writable(root) and not draft.is_staged(root)]
        live += [root for root in draft.opened if within_any(root, self.roots) and not within_any(root, live)]
        live = [root for root in live if layout.writable(root) and not draft.is_staged(root)]
        masked = [path for path, mask in layout.masks.items() if mask.kind == "stand_in"]
        writable = [r for r in self.repositories if layout.writable(r.common_dir)]
        if has_masks and writable:
            git_guard.add(self, is_blind=bool(draft.top) and not around and not layout.visible(draft.top))
        return Project(
            roots=tuple(live),
            stand_ins=tuple(it for path, it in self.stand_ins.items() if within_any(path, masked)),
            shadows=tuple(it for path, it in self.shadows.items() if path in layout.masks),
            secrets=tuple(self.secrets),
            named=tuple(path for path in self.named if layout.writable(path)),
            links=tuple(sorted(filter(layout.writable, self.links))),
            unguarded=tuple(self.unguarded),
            git_dirs=tuple(self.git_dirs),
            repositories=tuple(r for r in writable if not draft.is_staged(r.common_dir)),
            around=around,
            ways=tuple(link for link in layout.links if around and within(link, around.top)),
        )
