"""Standard output that is a file which the command may write anyway, as in `fumehood run -- make > log`.

Such a file is handed in as it is. Behind a pipe, `grep -r x . > found` could not tell that one of its inputs
is its output, and would feed on itself.
"""

import os
import stat

from fumehood.cli.streams.sinks import Sink
from fumehood.ipc.plan import Plan


class OutputFile(Sink):
    def __init__(self, fd: int, reader: int) -> None:
        super().__init__(fd)
        self.reader = reader

    def can_interject(self) -> bool:
        size = os.fstat(self.reader).st_size
        return not size or os.pread(self.reader, 1, size - 1) == b"\n"


def output_file(fd: int, plan: Plan) -> OutputFile | None:
    file = os.fstat(fd)
    if not stat.S_ISREG(file.st_mode):
        return None
    from fumehood.planner.view import GONE, View

    try:
        path = os.readlink(f"/proc/self/fd/{fd}")
        place = View(plan).resolve(path, False, GONE)
        if not (place and place.mount.kind == "write" and place.host):
            return None
        if not (os.path.samestat(os.lstat(place.host), file) and file.st_uid == os.geteuid()):
            return None
        return OutputFile(fd, os.open(f"/proc/self/fd/{fd}", os.O_RDONLY))
    except OSError:
        return None
