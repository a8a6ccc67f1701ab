"""Makes a chain of layers by random changes to a real overlay, and checks what each shortened stack shows.

usage: overlay_chain.py STATE SEED...
"""

import os
import shutil
import stat
import sys
from contextlib import contextmanager, suppress
from random import Random

from fumehood.environment import layers, merging
from fumehood.kernel import namespaces
from fumehood.kernel.mount import MS_PRIVATE, MS_REC, mount, umount2


@contextmanager
def mounted(state, lowers):
    """Yields the view and its upper folder."""
    top = f"{state}/{os.urandom(6).hex()}"
    for name in ("upper", "work", "view"):
        os.makedirs(f"{top}/{name}")
    options = f"userxattr,volatile,upperdir={top}/upper,workdir={top}/work,lowerdir={':'.join(lowers[::-1])}"
    mount("overlay", f"{top}/view", b"overlay", 0, options.encode())
    yield f"{top}/view", f"{top}/upper"
    umount2(f"{top}/view".encode(), 0)


def shown(path):
    found = os.lstat(path)  # fails for a whiteout that is listed
    if stat.S_ISLNK(found.st_mode):
        return os.readlink(path)
    facts = found.st_mode, found.st_mtime_ns, {name: os.getxattr(path, name) for name in os.listxattr(path)}
    if stat.S_ISDIR(found.st_mode):
        return facts, {name: shown(f"{path}/{name}") for name in os.listdir(path)}
    with open(path) as file:
        return facts, file.read()


def change(view, random):
    path, other = ("/".join([view, *random.choices("abc", k=random.randint(1, 3))]) for _ in range(2))
    act = random.choice(["file", "file", "folder", "folder", "remove", "remove", "link", "mode", "move"])
    with suppress(OSError):
        if act == "remove" or random.random() < 0.2:
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
    with suppress(OSError):
        if act == "file":
            with open(path, "a") as file:
                file.write(str(random.random()))
        elif act == "folder":
            os.makedirs(path)
        elif act == "link":
            os.symlink("/nowhere/at/all", path)
        elif act == "mode":
            os.chmod(path, random.choice([0, 0o555, 0o1777]))
            os.setxattr(path, random.choice(["user.note", "user.overlay.opaque"]), b"y")
        elif act == "move":
            os.rename(path, other)


def check(state, seed):
    random, outside = Random(seed), f"{state}/outside{seed}"  # as a staged workspace lies beneath its layers
    os.mkdir(outside)
    for _ in range(20):
        change(outside, random)

    def view_of(ids):
        with mounted(state, [outside, *(layers.path(state, one) for one in ids)]) as (view, _):
            return shown(view)[1]

    whole, short = [], []
    for _ in range(14):
        with mounted(state, [outside, *(layers.path(state, one) for one in short)]) as (view, upper):
            for _ in range(random.randint(1, 12)):
                change(view, random)
            expected = shown(view)[1]
        whole.append(layers.adopt(state, upper, sync=False))
        short = layers.shorten(state, [*short, whole[-1]])
        assert len(short) <= merging.MAX_STACK
        assert view_of(short) == expected, seed
    start, end = sorted(random.sample(range(len(whole) + 1), 2))
    assert view_of([*whole[:start], layers.merged(state, whole[start:end]), *whole[end:]]) == expected, seed


if __name__ == "__main__":
    uid, gid = os.geteuid(), os.getegid()
    namespaces.unshare(namespaces.FLAGS["mnt"] | namespaces.FLAGS["user"])
    namespaces.map_ids(0, 0, uid, gid)
    mount("", "/", None, MS_REC | MS_PRIVATE)
    merging.MAX_STACK = 4
    for number in sys.argv[2:]:
        check(sys.argv[1], int(number))
    os._exit(0)  # with no flush of the disk
