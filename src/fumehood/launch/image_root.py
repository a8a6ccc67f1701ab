"""Makes an image the root. `environment/generated.py` says why none of its links is on the way to a mount."""

from __future__ import annotations

import os
import sys

from fumehood.ipc import roots
from fumehood.ipc.inside import OWN_TREES
from fumehood.kernel import landlock
from fumehood.kernel.mount import MS_NODEV, MS_NOSUID, mount, move_mount, open_exactly, open_tree
from fumehood.launch import nss
from fumehood.launch.rootfs import IMAGE_PINS, SCRATCH, Root, write_new

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GENERATED = SCRATCH + "/generated"


def forbid_imports() -> None:
    """From the pivot on, the paths of Python's library are the image's. Init has all that it needs."""
    os.strerror(1)  # the C library loads its character conversions at their first use
    sys.meta_path.clear()
    sys.path_hooks.clear()
    sys.path_importer_cache.clear()
    sys.path.clear()


def switch(root: Root, image: dict[str, Any]) -> None:
    """Takes a root that has its base. The overlay replaces it, and gets its /dev, /proc and so on."""
    root.current = "image"
    os.mkdir(GENERATED)
    mount("generated", GENERATED, b"tmpfs", MS_NOSUID | MS_NODEV, b"mode=755")
    fill(image)
    layers = [GENERATED, *image["layers"][::-1]]
    # Volatile, or the end of each sandbox would wait for the whole disk to be flushed.
    options = b"lowerdir=%s,upperdir=%%d,workdir=%%d,volatile" % b":".join([b"%d"] * len(layers))
    writable = (f"{image['folder']}/{name}" for name in (roots.UPPER, roots.WORK))
    overlay = open_exactly(root.overlay(options, *layers, *writable, name="image"))

    # All are copied before any is attached, so that an alias shows nothing but the image.
    trees = [(target, copy_of(overlay, source)) for target, source in image["aliases"]]
    for path in OWN_TREES:
        root.make(path, True)
        trees.append((path, copy_of(root.fd, path)))
    if image["pins"]:
        root.make_closed(IMAGE_PINS)
        trees += [(target, copy_of(overlay, source)) for target, source in image["pins"]]
    for target, tree in trees:
        root.current = target
        place = open_exactly("." + target, dir_fd=overlay)
        move_mount(tree, place)
        os.close(place)
        if target in OWN_TREES and target != "/proc":
            root.frames.append(tree)
        else:
            os.close(tree)
    root.ruleset.allow(overlay, landlock.WRITE)
    root.replace_with(overlay, image["mount_points"])


def copy_of(top: int, path: str) -> int:
    origin = open_exactly("." + path, dir_fd=top)
    try:
        return open_tree(origin)
    finally:
        os.close(origin)


def fill(image: dict[str, Any]) -> None:
    """By name, as the tmpfs is new and its links come last. Files with equal content share their memory."""
    for path, mode, _ in image["folders"]:
        os.mkdir(GENERATED + path, mode)
        if mode & 0o022:
            os.chmod(GENERATED + path, mode)
    for path, mode in image["empty"]:
        os.mknod(GENERATED + path, mode)
    first: dict[bytes, str] = {}
    for path, content in image["files"]:
        if first.setdefault(content, path) == path:
            write_new(GENERATED + path, content)
        else:
            os.link(GENERATED + first[content], GENERATED + path)
    if image["nss_home"] is not None:
        home = open_exactly(GENERATED + image["nss_home"])
        nss.register(home)
        os.close(home)
    for path, text in image["links"]:
        os.symlink(text, GENERATED + path)
    for path, _, mtime in image["folders"]:
        if mtime:
            os.utime(GENERATED + path, ns=(mtime, mtime))
