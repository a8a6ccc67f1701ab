"""Runs a program whose state folder is on a small tmpfs, which only that program and its children see.

usage: small_disk.py FOLDER SIZE PROGRAM [ARG...]
"""

import os
import sys

from fumehood.kernel import namespaces
from fumehood.kernel.mount import MS_PRIVATE, MS_REC, mount

if __name__ == "__main__":
    folder, size, *command = sys.argv[1:]
    uid, gid = os.geteuid(), os.getegid()
    namespaces.unshare(namespaces.FLAGS["mnt"] | (namespaces.FLAGS["user"] if uid else 0))
    if uid:
        namespaces.map_ids(uid, gid, uid, gid)
    mount("", "/", None, MS_REC | MS_PRIVATE)
    mount("small", folder, b"tmpfs", 0, f"mode=700,size={size}".encode())
    os.execve(command[0], command, os.environ | {"FUMEHOOD_HOME": folder})
