"""The supervisor's side of a root that is an image: its lease, its upper folder and its top layer."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fumehood.environment import layers
from fumehood.environment.copies import remove_copies
from fumehood.environment.generated import Wanted, generate
from fumehood.environment.lookup import tree_of
from fumehood.errors import SetupError
from fumehood.evidence.state import FREE_SPACE, cause, root_path, roots_folder
from fumehood.ipc import roots
from fumehood.ipc.inside import NSS_DATABASE, OWN_TREES
from fumehood.ipc.plan import OWN, Plan
from fumehood.kernel import procfs
from fumehood.launch.rootfs import IMAGE_PINS
from fumehood.supervisor.launcher import Launcher
from fumehood.workspace.files.host import within

JAVA_OPTIONS = b"JAVA_TOOL_OPTIONS"
swept: set[str] = set()  # the folders that this supervisor has had cleared of others' leftovers


class ImageRoot:
    def __init__(self, plan: Plan, state: str, sandbox_id: str, launcher: Launcher) -> None:
        assert plan.image
        if not plan.image.layers:
            raise SetupError("the plan names an image, but none of its layers")
        self.plan, self.image = plan, plan.image
        self.files: list[tuple[str, bytes]] = []  # of the generated layer
        self.layers = tuple(layers.path(state, id) for id in plan.image.layers)
        self.folder = os.path.dirname(root_path(state, sandbox_id))
        self.aliases: list[str] = []
        self.generated: dict[str, tuple[int, bytes]] = {}  # the mode, and the content or a link's text
        launcher.register_roots(above := roots_folder(state))
        self.lease = layers.lease(state, plan.image.layers)
        try:
            self.lock = roots.create(self.folder)
        except OSError as error:
            os.close(self.lease)
            raise SetupError(f"cannot make the root's writable layer: {cause(error)}", FREE_SPACE) from None
        if above not in swept:
            swept.add(above)
            threading.Thread(target=roots.sweep, args=(above,), daemon=True).start()

    def own_variables(self) -> dict[bytes, bytes]:
        """Those that take precedence over the gateway's. None of the image's does."""
        return {name: value for name, value in self.plan.env.items() if name not in self.image.variables}

    def with_image_variables(self, env: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """They fill the gaps. Java takes the last of an option, so there both can stay."""
        if JAVA_OPTIONS in self.image.variables and JAVA_OPTIONS in env:
            env = env | {JAVA_OPTIONS: self.plan.env[JAVA_OPTIONS] + b" " + env[JAVA_OPTIONS]}
        taken = {name.upper() for name in env if name.upper().startswith(b"NPM_")}  # npm ignores their case
        return {name: value for name, value in self.plan.env.items() if name.upper() not in taken} | env

    def complete(self, spec: dict[str, Any]) -> dict[str, Any]:
        """Init's instructions, with all that lies on the image moved into its generated layer."""
        plan, image = self.plan, self.image
        points = _outermost([*((m.target, m.is_dir) for m in plan.mounts), *((t, True) for t in OWN_TREES)])
        mounted = tuple(f"{target}/" for target, _ in points)
        has_nss = any(path == NSS_DATABASE for path, _ in spec["files"])
        has_nss &= not f"{image.home}/".startswith(mounted)
        nss_folder = f"{image.home.rstrip('/')}/.pki"
        has_nss = has_nss and not tree_of(self.layers).mode(nss_folder)
        files = {p: data for p, data in (*plan.files, *spec["files"]) if not f"{p}/".startswith(mounted)}
        links = [link for link in plan.symlinks if not f"{link[0]}/".startswith(mounted)]
        marker = (f"{nss_folder}/.keep",) * has_nss  # only to learn where the home lies in the layer
        written = [mount.target for mount in plan.mounts if mount.kind in ("write", "stage")]
        wanted = Wanted(
            mounts=points,
            writable=tuple(target for target, _ in points if any(within(path, target) for path in written)),
            folders=tuple(path for path in image.folders if not f"{path}/".startswith(mounted)),
            files=(*files, *marker),
            links=tuple(links),
            replacing_links=tuple(link for link in links if link[1].startswith(f"{OWN}/")),
            hidden=image.hidden,
        )
        layer = generate(self.layers, wanted)
        # `mv` answers an overlay's EXDEV by copying and deleting, which would take a workspace along into
        # the layer that is discarded. A folder that is a mount point, even out of sight, gives EBUSY instead.
        pins = [(IMAGE_PINS + path, path) for path in ("", *layer.pins) if layer.pins]
        self.aliases = [target for target, _ in (*layer.aliases, *pins)]
        self.generated = {path[1:]: (stat.S_IFDIR | mode, b"") for path, mode, _ in layer.folders}
        self.generated |= {path[1:]: (stat.S_IFLNK | 0o777, os.fsencode(text)) for path, text in layer.links}
        for path in layer.files.keys() & files.keys():
            mode = 0o755 if files[path].startswith(b"#!") else 0o644
            self.generated[layer.files[path][1:]] = stat.S_IFREG | mode, files[path]
        nss_home = layer.files.get(marker[0], "") if marker else ""
        self.files = [(real, files[path]) for path, real in layer.files.items() if path in files]
        return spec | {
            "env": self.with_image_variables(spec["env"]),
            "files": [item for item in spec["files"] if item[0].startswith(f"{OWN}/")],
            "symlinks": [link for link in plan.symlinks if f"{link[0]}/".startswith(mounted)],
            "image": {
                "layers": self.layers,
                "folder": self.folder,
                "mount_points": [target for target, _ in points],
                "folders": layer.folders,
                "empty": layer.empty,
                "files": self.files,
                "links": layer.links,
                "aliases": layer.aliases,
                "pins": pins,
                "nss_home": nss_home.removesuffix("/.pki/.keep")
                if nss_home.endswith("/.pki/.keep")
                else None,
            },
        }

    def planned_mounts(self) -> dict[str, str]:
        """The kinds of those that `Plan.mounts` does not list."""
        return dict.fromkeys(OWN_TREES, "frame") | dict.fromkeys(["/", *self.aliases], "image")

    def mismatches(self, pid: int) -> Iterator[str]:
        """The root and each alias must be one overlay, and not a folder of the host's."""
        seen = {fields[4]: fields for fields in procfs.read_mount_table(pid)}
        for target in ("/", *self.aliases):
            fields = seen.get(target, [""] * 10)
            if fields[-3:-1] != ["overlay", "image"] or fields[2] != seen["/"][2]:
                yield f"{target} is not the image"
            elif not (fields[5].startswith("rw") and fields[-1].startswith("rw")):
                yield f"the state folder's file system gives {target} no writable layer"

    def close(self, has_run: bool) -> None:
        """Once the sandbox's processes are gone. Returns before the upper folder is."""
        os.close(self.lease)
        if self.image.is_kept and has_run:
            remove_copies(f"{self.folder}/{roots.UPPER}", self.files)
            with suppress(OSError):  # on a full disk; the folder stays until the next sweep
                roots.keep(self.lock)
            os.close(self.lock)
        else:
            threading.Thread(target=self.remove, daemon=True).start()

    def remove(self) -> None:
        """If the supervisor ends first, the launcher does the rest."""
        with suppress(OSError):
            try:
                roots.remove(self.folder, self.lock)
            finally:
                os.close(self.lock)


def _outermost(mounts: Iterable[tuple[str, bool]]) -> tuple[tuple[str, bool], ...]:
    found: list[tuple[str, bool]] = []
    for target, is_dir in sorted(mounts, key=lambda mount: mount[0] + "/"):
        if not (found and f"{target}/".startswith(found[-1][0] + "/")):
            found.append((target, is_dir))
    return tuple(found)
