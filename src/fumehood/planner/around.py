"""When the workspace is a repository's subfolder, git needs the other tracked files, or they look deleted."""

import os

from fumehood.ipc.plan import Mount, Repository
from fumehood.kernel.procfs import read_mounts
from fumehood.planner.layout import Layout
from fumehood.planner.staging import UPPER_LAYERS
from fumehood.workspace.files.host import Host, parent, within
from fumehood.workspace.git import discovery

BLIND = "so git takes them for deleted. A command that would record that is refused: use `git add .`."


def add_tracked_files(host: Host, layout: Layout, top: str, state: str, is_wanted: bool) -> Repository | None:
    repository = discovery.repository_at(host, top) if top and not layout.visible(top) else None
    if repository is None or not layout.visible(repository.common_dir):
        return None
    if any(within(m.target, top) and m.kind not in ("read", "write") for m in layout.mounts.values()):
        obstacle = "it holds a system folder"
    else:
        obstacle = host.probe(_obstacle, top, state) if is_wanted else "this sandbox is kept to its folder"
    if obstacle:
        layout.notes.append(f"The other files of the repository {top!r} do not show ({obstacle}), {BLIND}")
        return None
    layout.mounts[top] = Mount("tracked", top, top, True, "the repository's tracked files, for git")
    return repository


def hints_on_dependencies(host: Host, layout: Layout, top: str, workspace: str) -> list[str]:
    """A monorepo keeps them above its packages, where git does not track them."""
    paths, folder = [], workspace
    while top and folder != top and within(folder, top):
        folder = parent(folder)
        paths += [f"{folder}/{name}" for name in ("node_modules", ".venv")]
    missing = [path for path in paths if host.trace(path).is_dir and not layout.visible(path)]
    return [f"{path} does not show inside; if the command needs it, add --read {path}" for path in missing]


def _obstacle(top: str, state: str) -> str:
    """They show through an overlay, whose upper layer in the state folder has a whiteout for each other."""
    if within(state, top):
        return "the state folder is in it"
    types = {mount["target"]: mount["type"] for mount in read_mounts(os.getpid())}
    if inner := next((target for target in types if target.startswith(top + "/")), None):
        return f"{inner!r} is a mount"
    kind = types.get(max((target for target in types if within(state, target)), key=len, default=""))
    return "" if kind in UPPER_LAYERS else f"the state folder is on {kind}, which has no whiteouts"
