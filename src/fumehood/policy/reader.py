"""Turns plain data into checked values, with errors that name the key.

A shape is a `Table`, `Tagged`, `ListOf` or `MapOf`, or a function that checks one value.
Data is always read over earlier values, so merging is reading twice: lists add up, single values replace.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import msgspec

from fumehood.errors import FumehoodError, PolicyError

MAX_TEXT = 128 * 1024  # what the kernel takes for one argument or environment variable

Key: TypeAlias = tuple[str | int, ...]
Check: TypeAlias = Callable[[Any], Any]


class Table:
    """Fixed keys, named as the struct encodes its fields. A field with no default is required.

    With `whole`, the table is one value: it replaces an earlier one, and `whole` checks the result.
    """

    def __init__(
        self, struct: type[msgspec.Struct], keys: Mapping[str, "Shape"], whole: Check | None = None
    ) -> None:
        self.whole = whole
        self.struct = struct
        self.keys = keys
        self.fields = dict(zip(struct.__struct_encode_fields__, struct.__struct_fields__, strict=True))


class Tagged:
    """A table whose `tag` key chooses a variant, by default the first, with keys of its own.

    It is read into a dict and takes the keys of every variant, because a later document may change the tag.
    """

    def __init__(self, tag: str, variants: Mapping[str, Mapping[str, "Shape"]]) -> None:
        self.tag = tag
        self.variants = variants
        self.keys: dict[str, Shape] = {tag: one_of(*variants)}
        for keys in variants.values():
            self.keys |= {name: shape for name, shape in keys.items() if name not in self.keys}


class ListOf(msgspec.Struct):
    """A list of values or tables. One string or number stands for a list of one."""

    item: "Shape"


class MapOf(msgspec.Struct):
    """A table whose keys the user chooses. `name` checks each key."""

    name: Check
    item: "Shape"


Shape: TypeAlias = Table | Tagged | ListOf | MapOf | Check


class Reader:
    """Reads one document. `locate` gives the place of a key, to go before it in an error."""

    def __init__(self, root: Shape, locate: Callable[[Key], str], at: Key = ()) -> None:
        self.root = root
        self.locate = locate
        self.key: list[str | int] = [*at]  # where reading has got to, and so where an error arose

    def read(self, data: object, earlier: Any) -> Any:
        try:
            return self._read(self.root, data, earlier)
        except FumehoodError as error:
            place = self.locate(tuple(self.key)) + (f"{dotted(self.key)}: " if self.key else "")
            raise type(error)(place + error.message, error.remedy) from None

    def _read(self, shape: Shape, value: object, earlier: Any) -> Any:
        if isinstance(shape, Table):
            return self._table(shape, value, earlier)
        if isinstance(shape, Tagged):
            return self._tagged(shape, value, earlier or {shape.tag: next(iter(shape.variants))})
        if isinstance(shape, ListOf):
            return self._list(shape, value, earlier or ())
        if isinstance(shape, MapOf):
            return self._map(shape, value, earlier or {})
        return shape(value)

    def _under(self, step: str | int, shape: Shape, value: object, earlier: Any = None) -> Any:
        self.key.append(step)
        result = self._read(shape, value, earlier)
        self.key.pop()
        return result

    def _table(self, table: Table, value: object, earlier: Any) -> Any:
        given = _mapping(value, "its keys are " + ", ".join(table.keys))
        values, earlier = {}, None if table.whole else earlier
        for name, item in given.items():
            if name not in table.keys:
                raise self._unknown(table, name)
            field = table.fields[name]
            values[field] = self._under(name, table.keys[name], item, getattr(earlier, field, None))
        if earlier is not None:
            return msgspec.structs.replace(earlier, **values)
        for wanted in _required(table.struct):
            if wanted.name not in values:
                raise PolicyError(f"{wanted.encode_name} is missing", f"add the key {wanted.encode_name}")
        result = table.struct(**values)
        if table.whole:
            table.whole(result)
        return result

    def _tagged(self, table: Tagged, value: object, earlier: dict[str, Any]) -> dict[str, Any]:
        given = _mapping(value, "its keys are " + ", ".join(table.keys))
        values = dict(earlier)
        for name in sorted(given, key=lambda name: name != table.tag):
            if name not in table.keys:
                raise self._unknown(table, name)
            shape = table.variants[values[table.tag]].get(name, table.keys[name])
            values[name] = self._under(name, shape, given[name], values.get(name))
        return values

    def _list(self, shape: ListOf, value: object, earlier: tuple[Any, ...]) -> tuple[Any, ...]:
        if (isinstance(value, str) or type(value) is int) and not isinstance(shape.item, Table):
            if "," in str(value):
                raise PolicyError("is this one item or several?", 'write a list: ["a", "b"], or ["a,b"]')
            return (*earlier, self._read(shape.item, value, None))
        if not isinstance(value, list | tuple):
            entry = f"start each entry with [[{dotted(self.key)}]]"
            raise expected("a list", value, entry if isinstance(shape.item, Table) else 'write ["a", "b"]')
        return (*earlier, *(self._under(index, shape.item, item) for index, item in enumerate(value)))

    def _map(self, shape: MapOf, value: object, earlier: dict[str, Any]) -> dict[str, Any]:
        result = dict(earlier)
        for name, item in _mapping(value, "write { NAME = ... }").items():
            key = shape.name(name)
            result[key] = self._under(name, shape.item, item, earlier.get(key))
        return result

    def _unknown(self, table: Table | Tagged, name: str) -> PolicyError:
        """Suggests the same name in another table, then a near name in this one, then one anywhere."""
        here = tuple(step for step in self.key if isinstance(step, str))
        self.key.append(name)
        known = [*all_keys(self.root), ("include",)]
        word = name.rpartition(".")[2].strip().lower()
        names = [key[-1] for key in known]
        near = word if word in names else nearest(word, table.keys) or nearest(word, names)
        valid = "valid keys here: " + ", ".join(table.keys)
        if near is None:
            return PolicyError("unknown key", valid)
        if near in table.keys or (*here, near) in known:
            return PolicyError(f"unknown key; did you mean {near!r}?", valid)
        homes = list(dict.fromkeys(key for key in known if key[-1] == near))
        places = (f"under [{'.'.join(key[:-1])}]" if key[:-1] else "above the first table" for key in homes)
        return PolicyError(
            f"unknown key; did you mean {' or '.join(repr('.'.join(key)) for key in homes)}?",
            f"put {near} {' or '.join(places)}",
        )


def all_keys(shape: Shape, at: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(shape, Table | Tagged):
        for name, inner in shape.keys.items():
            yield (*at, name)
            yield from all_keys(inner, (*at, name))
    elif isinstance(shape, ListOf | MapOf):
        yield from all_keys(shape.item, (*at, "NAME") if isinstance(shape, MapOf) else at)


@functools.cache  # msgspec evaluates every annotation each time it is asked
def _required(struct: type[msgspec.Struct]) -> list[msgspec.structs.FieldInfo]:
    return [field for field in msgspec.structs.fields(struct) if field.required]


def _mapping(value: object, remedy: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise expected("a table", value, remedy)
    for name in value:
        if not isinstance(name, str):
            raise expected("a string as a key", name, remedy)
    return value


def as_list(value: object) -> Sequence[object]:
    """One value stands for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def dotted(key: Iterable[str | int]) -> str:
    """A key as errors show it: filesystem.read[0]."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{_name(step)}" for step in key)
    return "".join(steps).removeprefix(".")


def _name(name: str) -> str:
    bare = name.isascii() and name.replace("-", "_").isidentifier() and len(name) <= 60
    return name if bare else shown(name)


def shown(text: str) -> str:
    """The user's text, quoted, short and free of control codes."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word[:60].lower(), list(choices), n=1)), None)


def did_you_mean(word: str, choices: Iterable[str], before: str = "", after: str = "") -> str:
    """The end of an error's message, if a choice is near in any case. It is shown between the two texts."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = nearest(word, by_lower)
    return f"; did you mean {before + by_lower[near] + after!r}?" if near else ""


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Puts the place in front of any error that the block raises."""
    try:
        yield
    except FumehoodError as error:
        raise error.within(place) from None


def expected(what: str, value: object, remedy: str) -> PolicyError:
    """Names the type and never the value, which may be a secret."""
    kinds = {str: "a string", bool: "a boolean", int: "a number", float: "a number", dict: "a table"}
    found = "null" if value is None else kinds.get(type(value), f"a {type(value).__name__}")
    return PolicyError(f"expected {what}, found {found}", remedy)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise expected("a string", value, "put the value in double quotes")
    if "\0" in value:
        raise PolicyError("holds a NUL character", "remove it")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise PolicyError("is not valid UTF-8", "write it in UTF-8") from None
    if size >= MAX_TEXT:
        raise PolicyError("is too long", "keep it under 128KiB")
    return value


def path(value: object) -> str:
    name = text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not name.strip():
        raise PolicyError("the path is empty", 'remove it, or write "." for the workspace')
    if len(name.encode()) >= 4096:
        raise PolicyError("the path is too long", "keep it under 4096 bytes")
    return name


def text_like(pattern: str, message: str, remedy: str) -> Callable[[object], str]:
    """Text that fits a regex. The error shows the text only where `message` has a {}."""

    def check(value: object) -> str:
        if not re.fullmatch(pattern, given := text(value), re.ASCII):
            raise PolicyError(message.format(shown(given)), remedy)
        return given

    return check


variable = text_like(
    r"[A-Za-z_][A-Za-z0-9_.-]{0,254}",
    "not a variable name",  # without the text: a wrong name is often NAME=secret
    'write whole names, without $, * or =: pass = ["CI"], or set = { NODE_ENV = "test" }',
)


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise expected("true or false", value, "write true or false, without quotes")
    return value


def version_of(known: int) -> Callable[[object], int]:
    def check(value: object) -> int:
        if type(value) is int and value > known:
            raise PolicyError(f"is newer than this Fumehood, which reads version {known}", "upgrade Fumehood")
        if isinstance(value, bool) or value not in (known, str(known)):
            raise PolicyError("unknown version", f"write version = {known}")
        return known

    return check


def one_of(*choices: str) -> Check:
    remedy = "choose from: " + ", ".join(choices)

    def check(value: object) -> str:
        if not isinstance(value, str):
            raise expected("a string", value, remedy)
        if (word := value.strip().lower()) not in choices:
            raise PolicyError(f"unknown value {shown(value)}{did_you_mean(value, choices)}", remedy)
        return choices[choices.index(word)]

    return check


def or_word(amount: Check, *words: str) -> Check:
    """An amount, or one of a few words in its place."""

    def check(value: object) -> Any:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        try:
            return amount(value)
        except PolicyError as error:
            near = did_you_mean(value, words) if isinstance(value, str) else ""
            raise PolicyError(
                error.message + near, f"{error.remedy}; or one of: {', '.join(words)}"
            ) from None

    return check
