"""Parameters typed by a model: single values, and bodies in JSON. What the model lacks is unreadable."""

import base64
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.head import safe_name
from fumehood.protocols.aws.model import Member, Model, Shape

INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,18})")
DECIMAL = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")
BITS = {"integer": 31, "long": 63}  # a server could wrap a larger number round


def unknown(name: str) -> Unreadable:
    return Unreadable(f"the parameter {safe_name(name)} is not one of this operation's")


def repeated(name: str) -> Unreadable:
    return Unreadable(f"the parameter {safe_name(name)} is repeated")


def mistyped(name: str) -> Unreadable:
    return Unreadable(f"the parameter {safe_name(name)} has the wrong type")


def from_text(kind: str, text: str, name: str) -> Any:
    """A time becomes seconds since 1970, and a blob stays in base64."""
    try:
        if kind == "string":
            return text
        if kind == "blob":
            return base64.b64encode(base64.b64decode(text, validate=True)).decode()
        if kind == "boolean" and text in ("true", "false"):
            return text == "true"
        if kind in BITS and INTEGER.fullmatch(text) and -(2 ** BITS[kind]) <= int(text) < 2 ** BITS[kind]:
            return int(text)
        if kind in ("float", "double", "timestamp") and DECIMAL.fullmatch(text):
            return float(text)
        if kind == "timestamp":
            time = datetime.fromisoformat(text) if text[:1].isdigit() else parsedate_to_datetime(text)
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    raise mistyped(name)


def from_json(model: Model, shape: Shape, value: Any, name: str) -> Any:
    def inner(member: Member, item: Any, name: str) -> Any:
        return None if item is None else from_json(model, model.shapes[member.shape], item, name)

    if shape.document:
        return value
    if shape.type == "structure" and isinstance(value, dict):
        fields = {m.location_name or field: field for field, m in shape.members.items() if not m.location}
        if extra := value.keys() - fields.keys():
            raise unknown(min(extra))
        given = {fields[key]: item for key, item in value.items() if item is not None}
        return {field: inner(shape.members[field], item, field) for field, item in given.items()}
    if shape.member and isinstance(value, list):
        return [inner(shape.member, item, name) for item in value]
    if shape.value and isinstance(value, dict):
        return {key: inner(shape.value, item, name) for key, item in value.items()}
    if isinstance(value, str) and shape.type in ("string", "blob", "timestamp"):
        return from_text(shape.type, value, name)
    if isinstance(value, int | float) and shape.type not in ("string", "blob"):
        return from_text(shape.type, str(value).lower(), name)
    raise mistyped(name)
