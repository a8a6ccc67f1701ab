"""The parts of a plan whose root is the host's system. `image.py` has the same steps for an image."""

from fumehood.ipc.plan import HOME
from fumehood.planner import etc_copy
from fumehood.planner.draft import PlanDraft
from fumehood.planner.environment import base_env
from fumehood.planner.git_settings import SettingsCopier
from fumehood.planner.masks import Masks
from fumehood.planner.runtime import add_run
from fumehood.planner.search_path import SearchPath
from fumehood.planner.versions import add_version_files
from fumehood.policy.schema import Filesystem
from fumehood.workspace.files.host import within


class HostRoot:
    """The planner calls the methods in this order."""

    home = HOME
    has_callers_settings = True

    def __init__(self, draft: PlanDraft, files: Filesystem, ids: tuple[int, int], has_masks: bool) -> None:
        self.draft, self.host, self.layout = draft, draft.host, draft.layout
        self.files, self.ids, self.has_masks = files, ids, has_masks

    def add_programs(self, copier: SettingsCopier) -> None:
        self.tools = tools = self.draft.add_toolchains(self._etc(()).system_links)
        self.env = tools.env | add_version_files(self.draft, tools.env)
        copier.search_path = [
            entry for entry, real in tools.path if self.layout.visible(real) or real in tools.in_part
        ]

    def settle_search_path(self, copier: SettingsCopier) -> None:
        """Once the masks are in."""
        has_named_home = self.files.home is not None
        search = SearchPath(self.host, self.layout, self.tools, self.draft.homes[0], has_named_home)
        self.env["PATH"] = search.text
        if "git" in search.withheld:  # or the guard, which comes first, would run the next git on PATH
            copier.search_path = []

    def variables(self) -> dict[bytes, bytes]:
        return base_env(self.host, self.layout, self.env, self.draft.env)

    def finish(self, masks: Masks) -> tuple[etc_copy.Etc, None]:
        hidden = (m.target for m in masks.wanted() if m.kind == "hide" and within(m.target, "/etc"))
        etc = self._etc(tuple(sorted(hidden)))
        if self.has_masks:
            etc.add_to(self.layout)
            add_run(self.host, self.layout, self.ids[0])
        return etc, None

    def _etc(self, hidden: tuple[str, ...]) -> etc_copy.Etc:
        return self.host.probe(etc_copy.current, self.draft.state.real, hidden, not self.has_masks)
