"""What both servers of the page do alike: take an answer, and write an error."""

import msgspec

from fumehood.apps.service import shapes
from fumehood.apps.service.refusal import Refusal
from fumehood.authority import pending
from fumehood.errors import FumehoodError


def give(state: str, id: str, body: shapes.Answer, by: str, origin: str | None) -> shapes.Answered:
    """`origin` is that header, checked already. A browser always sends it, and a script only on purpose."""
    answer = pending.Answer(body.approve, by, body.reason, "page" if origin else "http", body.for_run)
    try:
        pending.give(state, id, answer)
    except pending.NoScopeError as error:
        raise Refusal(422, error.message, error.remedy) from None
    except FumehoodError as error:
        raise Refusal(409, error.message, error.remedy) from None
    return shapes.Answered(id, answer.approved)


def error_body(error: FumehoodError) -> bytes:
    words = {"error": error.message, "remedy": error.remedy}
    return (
        msgspec.json.encode({key: text.encode(errors="replace").decode() for key, text in words.items()})
        + b"\n"
    )
