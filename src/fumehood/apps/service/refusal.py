"""Errors as HTTP answers."""

import errno

from fumehood.errors import DeniedError, FileError, FumehoodError, PolicyError, UnsupportedError

STATUSES = {
    400: "The request does not fit its schema",
    401: "The token is missing or wrong",
    403: "Not allowed: more than the ceiling, the other token's route, or a request from another site",
    404: "No such thing",
    408: "The body came too slowly",
    409: "The sandbox or the approval has ended",
    413: "The body, the file or the snapshot is too large",
    415: "The body is not declared as JSON",
    422: "The request is well formed, but cannot be carried out",
    429: "The server is full; try again after Retry-After seconds",
    503: "The server is shutting down, or cannot start sandboxes",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
FILE_STATUSES = {
    errno.ENOENT: 404,
    errno.EFBIG: 413,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
}


class Refusal(FumehoodError):
    def __init__(self, status: int, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.status = status


def status_of(error: FumehoodError) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, FileError):
        return FILE_STATUSES.get(error.errno or 0, 422)
    if isinstance(error, DeniedError):
        return 403
    return 422 if isinstance(error, PolicyError | UnsupportedError) else 503
