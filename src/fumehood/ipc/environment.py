"""Environment variables in a memfd, so that they pass through the supervisor without being read."""

import os
from collections.abc import Mapping

from fumehood.kernel.memfd import memfd_create


def pack_environment(environ: Mapping[str, str]) -> int:
    fd = memfd_create("environment")
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(os.fsencode(f"{name}={value}\0") for name, value in environ.items())
    except BaseException:
        os.close(fd)
        raise
    return fd


def read_environment(fd: int) -> dict[str, str]:
    entries = os.fsdecode(os.pread(fd, os.fstat(fd).st_size, 0)).split("\0")[:-1]
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
