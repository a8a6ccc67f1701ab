"""A refusal in each vendor's own form, so that its SDKs and agents show the message."""

from typing import Any

# By status: the name that Anthropic and OpenAI give to such an error, and Google's.
NAMES = {
    403: ("permission_error", "PERMISSION_DENIED"),
    502: ("api_error", "UNAVAILABLE"),
    503: ("api_error", "UNAVAILABLE"),
}
OTHERWISE = ("invalid_request_error", "INVALID_ARGUMENT")


def error_in(format: str, status: int, message: str, code: str, field: str) -> dict[str, Any]:
    kind, googles = NAMES.get(status, OTHERWISE)
    if format == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    if format == "openai":
        return {"error": {"message": message, "type": kind, "param": field or None, "code": code}}
    return {"error": {"code": status, "message": message, "status": googles}}
