"""Points the home's NSS database at the sandbox's roots. Chromium and Electron read no system store.

The home gets only a reference to a fixed path in /etc. It is right in every later run too, and NSS passes
over it in a run that has no such roots.
"""

from __future__ import annotations

import os
import stat

from fumehood.kernel.mount import open_exactly

FOLDERS = (".pki/nssdb", ".local/share/pki/nssdb")  # Chromium takes the first that exists
MODULE = b"""library=libsoftokn3.so
name=Fumehood roots
parameters=configdir='sql:/etc/fumehood/nssdb' flags=readOnly,noKeyDB,noModDB tokenDescription=Fumehood

"""
MAX_MODULES = 64 * 1024  # the list has a few hundred bytes for each module
WITHIN_ONE_MOUNT = (
    0x1 | 0x4
)  # RESOLVE_NO_XDEV and RESOLVE_NO_SYMLINKS: a grant or an earlier run's link ends it


def register(home: int) -> None:
    """Raises OSError if the place is not the home's own, or holds something else."""
    folder = os.dup(home)
    try:
        for name in next((path for path in FOLDERS if _exists(home, path)), FOLDERS[0]).split("/"):
            if not _exists(folder, name):
                os.mkdir(name, 0o700, dir_fd=folder)
            folder, above = open_exactly(name, os.O_DIRECTORY, folder, WITHIN_ONE_MOUNT), folder
            os.close(above)
        if _exists(folder, "pkcs11.txt"):
            os.close(open_exactly("pkcs11.txt", 0, folder, WITHIN_ONE_MOUNT))
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open("pkcs11.txt", flags, 0o600, dir_fd=folder)
    finally:
        os.close(folder)
    try:
        if stat.S_ISREG(os.fstat(fd).st_mode) and b"Fumehood roots" not in (
            listed := os.read(fd, MAX_MODULES)
        ):
            os.write(fd, b"\n" * bool(listed and not listed.endswith(b"\n\n")) + MODULE)
    finally:
        os.close(fd)


def _exists(folder: int, path: str) -> bool:
    return os.access(path, os.F_OK, dir_fd=folder, follow_symlinks=False)
