"""When the workspace is a repository's subfolder, git needs the other tracked files, or they look deleted."""

from fumehood.ipc.plan import Mount, Repository
from fumehood.planner.layout import Layout
from fumehood.planner.staging import UPPER_LAYERS, overlay_facts
from fumehood.workspace.files.host import Host, within
from fumehood.workspace.git import discovery

EFFECT = "so git takes them for deleted. A command that would record that is refused: use `git add .`."


def add_tracked_files(host: Host, layout: Layout, top: str, state: str, is_wanted: bool) -> Repository | None:
    repository = discovery.repository_at(host, top) if top and not layout.visible(top) else None
    if repository is None or not layout.visible(repository.common_dir):
        return None
    if any(within(m.target, top) and m.kind not in ("read", "write") for m in layout.mounts.values()):
        obstacle = "it holds a system folder"
    else:
        obstacle = host.probe(_obstacle, top, state) if is_wanted else "this sandbox is kept to its folder"
    if obstacle:
        layout.notes.append(f"The other files of the repository {top!r} do not show ({obstacle}), {EFFECT}")
        return None
    layout.mounts[top] = Mount("tracked", top, top, True, "the repository's tracked files, for git")
    return repository


def _obstacle(top: str, state: str) -> str:
    """Why the tracked files cannot be shown by an overlay with a whiteout for each untracked one, or ""."""
    if within(state, top):
        return "the state folder is in it"
    inner, kind = overlay_facts(top, state)
    if inner:
        return f"{inner!r} is a mount"
    return "" if kind in UPPER_LAYERS else f"the state folder is on {kind}, which has no whiteouts"
