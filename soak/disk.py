"""A small disk for the state folder: a tmpfs that only the soak's own mount namespace has."""

import errno
import os
from pathlib import Path

from fumehood.kernel import mount, namespaces


class Disk:
    def __init__(self, folder: Path, size: int) -> None:
        """Only for a process with one thread."""
        uid, gid = os.geteuid(), os.getegid()
        namespaces.unshare(namespaces.FLAGS["mnt"] | (namespaces.FLAGS["user"] if uid else 0))
        if uid:
            namespaces.map_ids(uid, gid, uid, gid)
        mount.mount("none", "/", None, mount.MS_REC | mount.MS_PRIVATE)
        folder.mkdir()
        mount.mount("soak", str(folder), b"tmpfs", 0, b"size=%d,mode=700" % size)
        self.folder, self.ballast = folder, folder / "ballast"

    def fill(self) -> None:
        with open(self.ballast, "ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self) -> None:
        self.ballast.unlink(missing_ok=True)

    def unmount(self) -> bool:
        """False if something still holds a file on it. It goes either way."""
        try:
            mount.umount2(bytes(self.folder), 0)
        except OSError:
            mount.umount2(bytes(self.folder), 2)  # MNT_DETACH
            return False
        return True
