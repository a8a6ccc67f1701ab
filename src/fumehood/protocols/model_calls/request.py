"""Reads a call's body, in the front."""

from collections.abc import Sequence
from typing import Any

from fumehood.protocols import http
from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.model_calls import anthropic, body, gemini, openai
from fumehood.protocols.model_calls.endpoints import too_large
from fumehood.protocols.model_calls.needs import Need
from fumehood.protocols.model_calls.walk import Walk

FORMATS = {
    "anthropic": anthropic.CALL,
    "openai": openai.CALL,
    "gemini": gemini.CALL,
    "interactions": gemini.INTERACTION,
}


def read(request: Any, sent: bytes, whole: bool, settings: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """As the front calls every reader. `settings` are an endpoint's `formats` and `is_model_call`."""
    try:
        if not whole:
            raise too_large()
        walk = _walked(request.headers, sent, *settings)
        return {"needs": list(walk.found.values()), "carried": walk.carried}, {}
    except Unreadable as why:
        return {}, {"needs": str(why)}


def needs_in(headers: http.Headers, sent: bytes, formats: Sequence[str], is_model_call: bool) -> list[Need]:
    """Raises Unreadable."""
    return list(_walked(headers, sent, formats, is_model_call).found.values())


def _walked(headers: http.Headers, sent: bytes, formats: Sequence[str], is_model_call: bool) -> Walk:
    call, walk = body.parse(headers, sent) if sent else {}, Walk(is_model_call)
    if is_model_call and not isinstance(call, dict):
        raise Unreadable("its body is not a JSON object")
    for name in formats:
        FORMATS[name](walk, call)
    return walk
