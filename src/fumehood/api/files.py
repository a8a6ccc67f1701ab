"""The file methods of `Sandbox`."""

import errno
import os

from fumehood.api.handle import Handle
from fumehood.api.parameters import MAX_READ, Path, as_bytes, check_span
from fumehood.errors import FileError, FumehoodError, MissingFileError
from fumehood.ipc import messages

MAX_UNSIZED = 1 << 20  # read by default of a file that claims to be empty, as those in /proc do


class Files:
    handle: Handle

    def read_file(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        """Reads a file as a command would see it: from `offset` to its end, or at most `size` bytes.

        A relative path starts at the workspace, and `~/` at the sandbox's home. One call reads up to 1 GiB.
        """
        check_span(offset, size)
        fd = open_file(self.handle, path, writing=False)
        try:
            return read_span(fd, offset, size)
        except OSError as error:
            raise file_error(path, error.errno or errno.EIO) from None
        finally:
            os.close(fd)

    def write_file(self, path: Path, content: str | bytes) -> None:
        """Writes a file with a command's rights, and makes the folders on the way to it."""
        data = as_bytes(content, "a file's content")
        fd = open_file(self.handle, path, writing=True)
        try:
            with open(fd, "wb") as file:
                file.write(data)
        except OSError as error:
            raise file_error(path, error.errno or errno.EIO) from None


def open_file(handle: Handle, path: Path, *, writing: bool) -> int:
    """A descriptor that was opened with a command's rights."""
    answer, fds = handle.link.ask(messages.OpenFile(handle.id, handle.inside(path), writing))
    if answer.errno:
        raise file_error(path, answer.errno)
    return fds[0]


def is_answering(handle: Handle) -> bool:
    """Asks init to open a folder as a file. Only a running init can refuse that."""
    try:
        os.close(open_file(handle, "/", writing=False))
    except FumehoodError as error:
        return isinstance(error, FileError)
    return True


def read_span(fd: int, offset: int, size: int | None) -> bytes:
    if length := os.fstat(fd).st_size:
        left = length - offset if size is None else min(size, length - offset)
    else:
        left = MAX_UNSIZED if size is None else size
    if left > MAX_READ:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    parts = []
    while left > 0 and (part := os.pread(fd, left, offset)):
        parts.append(part)
        offset, left = offset + len(part), left - len(part)
    return b"".join(parts)


def file_error(path: Path, code: int) -> FileError:
    reason = "not a plain file" if code in (errno.EINVAL, errno.ENXIO) else os.strerror(code)
    error = (MissingFileError if code == errno.ENOENT else FileError)(
        f"{os.fspath(path)}: {reason}",
        remedy="check the path: only what the policy grants exists in the sandbox",
    )
    error.errno = code
    return error
