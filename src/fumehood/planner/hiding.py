"""Hides the project's credential files, and keeps git from seeing any hidden file as a change."""

import os
import re
import stat

from fumehood.ipc.plan import Mount, SecretSearch
from fumehood.planner import git, git_settings, secrets
from fumehood.planner.masks import Masks
from fumehood.planner.project import MAX_SHADOW_FILES, ProjectDraft
from fumehood.planner.secrets import SecretFile
from fumehood.workspace.files.host import Trace, nearest, parent, within
from fumehood.workspace.files.wording import listed
from fumehood.workspace.git import gitconfig, gitkeys
from fumehood.workspace.git.tracked import Tracked
from fumehood.workspace.project import search
from fumehood.workspace.sensitive import host_run, secret_files

CLOSED = "cannot be searched for secrets"
MAX_LATER_TOPS = 20  # folders above hidden files, in which a run may start a repository


def find_secrets(project: ProjectDraft) -> dict[str, SecretFile]:
    """The project's files with secrets that the sandbox could read, by their real paths."""
    host, workspace = project.host, project.draft.inside
    found: dict[str, SecretFile] = {}
    for root in project.roots:
        found |= secrets.candidates(host, root, search.matches(host, root, project.state).paths, workspace)
    for file in _named_by_settings(project):
        note = secret_files.note(os.path.relpath(file.real, workspace))
        found[file.real] = SecretFile(file, "git's credentials", f"# {note}\n".encode())
    for path in list(found):
        mount = project.layout.under(path)
        if path in project.revealed or not (mount and mount.kind in ("read", "write")):
            del found[path]
    entries = project.indexes.tracked(found)
    return {p: it for p, it in found.items() if not secrets.is_public(host, project.state, p, entries.get(p))}


def _named_by_settings(project: ProjectDraft) -> list[Trace]:
    """Included files with a credential, and the files in which git stores or finds one."""
    host, home, paths = project.host, project.draft.home, list[str]()
    for folder in project.git_dirs:
        own = host_run.configs_of(folder)
        loaded = git_settings.load(host, home, *own)
        paths += [
            p for p in loaded.files[len(own) :] if gitkeys.withholds(b"", gitconfig.parse(host.read(p)))
        ]
        for key, value, _ in loaded.settings:
            store = re.search(r"--file[= ]\"?([^\s\"]+)", value) if key.endswith(".helper") else None
            if store or (key.startswith("http.") and key.endswith((".cookiefile", ".sslkey"))):
                top = git.named_worktree(host, folder) or folder
                paths.append(git_settings.locate(store[1] if store else value, top, home))
    return [file for file in map(host.trace, paths) if stat.S_ISREG(file.mode)]


def hide_secrets(project: ProjectDraft, masks: Masks) -> None:
    layout, workspace = project.layout, project.draft.inside
    for folder in project.found.closed:  # a run could open it again
        masks.add("hide", project.host.trace(folder), CLOSED)
    if project.found.closed:
        names = listed(project.found.closed, workspace)
        layout.notes.append(f"Hidden, since they {CLOSED}: {names}. `chmod u+rx` lifts that.")
    found = find_secrets(project)
    for path, secret in found.items():
        if masks.kind_at(path) != "hide":
            masks.add("stand_in", secret.file, f"holds {secret.why}")
            project.stand_ins[path] = secrets.stand_in(path, secret.stand_in, None)
            project.secrets.append(path)
    copies = [path for path in project.secrets if secrets.is_copied_stand_in(project.host, path)]
    if real := [path for path in project.secrets if path not in copies]:
        layout.notes.append(f"Secrets are hidden in {listed(real, workspace)}. `--read FILE` shows one.")
    if copies:
        layout.notes.append(
            f"On the host, {listed(copies, workspace)} has Fumehood's placeholder where secrets should be: "
            "a sandbox copied it from a hidden file. Copy the real one outside, or fill it in and delete "
            "the placeholder's line."
        )
    masks.cover_hard_links()
    hidden = {
        m.target: m for m in masks.wanted() if m.kind in ("hide", "stand_in") and layout.shows(m.target)
    }
    _stand_in_for_tracked(project, masks, hidden)
    _keep_from_git(project, sorted(hidden))
    project.search = _search(project, masks, found)


def _search(project: ProjectDraft, masks: Masks, found: dict[str, SecretFile]) -> SecretSearch:
    host, draft = project.host, project.draft
    paths = (path for root in project.roots for path in search.matches(host, root, project.state).paths)
    seen = ((path, host.seen.get(path)) for path in paths)
    untracked = set(project.secrets).difference(project.hidden_tracked)
    return SecretSearch(
        roots=tuple(project.roots),
        hide=tuple(masks.hide_patterns),
        revealed=tuple(grant.real for grant in draft.named.values() if not grant.is_dir),
        judged=tuple(
            (os.fsencode(path), it.st_ctime_ns) for path, it in seen if it and not stat.S_ISDIR(it.st_mode)
        ),
        followed=tuple(
            (path, nearest(secret.name, project.roots), secret.name)
            for path, secret in found.items()
            if secret.name
            and secret.name.isprintable()
            and path in untracked
            and masks.kind_at(path) == "stand_in"
        ),
    )


def _stand_in_for_tracked(project: ProjectDraft, masks: Masks, hidden: dict[str, Mount]) -> None:
    """Git has to open each tracked file, so what lies in the place of a hidden one must be readable."""
    groups: dict[str, dict[str, Tracked]] = {}
    for path, entry in project.indexes.tracked(hidden).items():
        masked = nearest(path, hidden)
        if masked and hidden[masked].is_dir == (masked != path) and path.isprintable():
            groups.setdefault(masked, {})[path] = entry
    for masked, entries in groups.items():
        if len(entries) > MAX_SHADOW_FILES:
            project.layout.notes.append(f"{masked!r} hides too many tracked files for `git add -A` to work.")
            continue
        masks.replace(Mount("stand_in", masked, "", hidden[masked].is_dir, hidden[masked].why))
        for path, entry in entries.items():
            known = project.stand_ins.get(path)
            content = known.content if known else b"# Hidden by Fumehood.\n"
            if path in project.secrets:  # only what was added to it is secret
                content = project.indexes.indexed(path, entry) or content
            project.stand_ins[path] = secrets.stand_in(path, content, entry)
            project.hidden_tracked.append(path)


def _keep_from_git(project: ProjectDraft, hidden: list[str]) -> None:
    for repository, paths in project.indexes.by_repository(hidden).items():
        lines = project.added.setdefault(repository.common_dir, {})
        for name, text in secrets.git_lines(repository.top, paths).items():
            lines[name] = lines.get(name, b"") + text
    later: dict[str, list[str]] = {}
    for path in hidden:
        top = parent(path)
        while within(top, project.draft.inside) and not project.indexes.repository_of(path):
            later.setdefault(top, []).append(path)
            top = parent(top)
    for top in sorted(later, key=len)[:MAX_LATER_TOPS]:
        project.copier.add_lines_for(top, secrets.git_lines(top, later[top]))
