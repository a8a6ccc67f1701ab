"""A Python call's arguments as the plain data that rules read."""

import copy
import dataclasses
import datetime
import enum
import inspect
import math
import os
import uuid
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

MAX_DEPTH = 32  # also ends a cycle
MAX_VALUES = 100_000  # in one argument


class Opaque:
    """Stands for a value that cannot be read. It is of no type that a condition or a sum accepts."""

    def __init__(self, value: object) -> None:
        self.kind = type(value).__name__

    def __repr__(self) -> str:
        return f"<unreadable {self.kind}>"


class PlainValue:
    """One pass over one value. `unread` has the objects that it did not look into, by id."""

    def __init__(self, value: object) -> None:
        self.left = MAX_VALUES
        self.unread: dict[int, Any] = {}
        try:
            self.data = self._plain(value, 0)
        except Exception:  # too large, or the object's own code failed
            self.data, self.unread = Opaque(value), {id(value): value}

    def _plain(self, value: Any, depth: int) -> Any:
        self.left -= 1
        if self.left < 0 or depth > MAX_DEPTH:
            raise OverflowError
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return self._plain(value.value, depth + 1)
        # The base class's methods are used, as a subclass could override them to hide its value.
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int):
            return int.__int__(value)
        if isinstance(value, float) and math.isfinite(value):
            return float.__float__(value)
        # Not if rounding changes it: it could be rounded to within a limit.
        if isinstance(value, Decimal) and value.is_finite() and Decimal(repr(float(value))) == value:
            return int(value) if value == int(value) else float(value)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, uuid.UUID):
            return str(value)
        if isinstance(value, os.PathLike) and isinstance(path := os.fspath(value), str):
            return path
        if isinstance(value, list | tuple | set | frozenset):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {str.__str__(key): self._plain(item, depth + 1) for key, item in value.items()}
        if hasattr(type(value), "__pydantic_root_model__") and value.__pydantic_root_model__:
            return self._plain(value.root, depth + 1)
        if (fields := _fields(value)) is not None:
            return {name: self._plain(item, depth + 1) for name, item in fields.items() if item is not None}
        self.unread[id(value)] = value
        return Opaque(value)


def _fields(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):
        return dict(iter(value))  # not model_dump, whose serializers can hide or rewrite a field
    return None


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: PlainValue(value).data for name, value in attributes.items()}


def freeze(value: Any) -> tuple[Any, Any]:
    """A copy that the caller cannot change, and its plain data. What cannot be read is not copied."""
    if isinstance(value, bytearray):
        value = bytearray(value)
    first = PlainValue(value)
    try:
        private = copy.deepcopy(value, first.unread)
    except Exception:
        return value, Opaque(value)
    return private, PlainValue(private).data


def freeze_call(call: inspect.BoundArguments, opaque: Collection[str]) -> dict[str, Any]:
    """Gives the call copies of its arguments, defaults included, and returns them as `args.*`."""
    call.apply_defaults()
    found: dict[str, Any] = {}

    def take(name: str, value: Any) -> Any:
        value, data = (value, Opaque(value)) if name in opaque or name in found else freeze(value)
        found[name] = data
        return value

    for index, (name, value) in enumerate(call.arguments.items()):
        if call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            call.arguments[name] = {key: take(key, item) for key, item in value.items()}
        elif index or name not in ("self", "cls") or isinstance(value, str | int | float | list | dict):
            call.arguments[name] = take(name, value)
    return {name: data for name, data in found.items() if data is not None}  # None is how Python omits one
