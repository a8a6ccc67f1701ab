"""The parts that each vendor's format is described with.

Every shape takes a list in place of a value, as Gemini takes a value in place of a list. Keys are compared
without case or underscores: Gemini has two spellings of each, and servers in Go ignore case.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from fumehood.protocols.model_calls.needs import MAX_NAME, Need, inert
from fumehood.protocols.model_calls.references import fetched, mcp_server, stored, url_or_text
from fumehood.protocols.model_calls.walk import Shape, Walk

Table = Mapping[str, Shape]  # each key is one name, or several with spaces between
MAX_FOLDED = 1024
DATE = re.compile(r"_20\d\d_?\d\d_?\d\d\Z")
WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


def data(walk: Walk, value: Any) -> None:
    """The provider acts on nothing in it: text, a schema, a function's arguments."""


class Folded(dict[str, str]):
    """Keys as they are compared; empty for one that no format has. A dict, since every key is looked up."""

    def __missing__(self, key: str) -> str:
        if len(key) > MAX_NAME or not (key.isascii() and key.isprintable()):
            return ""
        if len(self) >= MAX_FOLDED:
            self.clear()
        name = self[key] = key.lower().replace("_", "").replace("-", "")
        return name


fold = Folded().__getitem__


def spread(table: Table, normalize: Callable[[str], str] = str) -> dict[str, Shape]:
    return {normalize(name): shape for names, shape in table.items() for name in names.split()}


def undated(kind: str) -> str:
    return DATE.sub("", kind[:MAX_NAME])


class Fields:
    """An object. `other` is for the keys that are not listed; by default each goes by its name."""

    def __init__(self, known: Table | None = None, other: Shape | None = None) -> None:
        self.known, self.other = spread(known or {}, fold), other

    def add(self, known: Table) -> None:
        """For a shape that holds itself."""
        self.known |= spread(known, fold)

    def __call__(self, walk: Walk, value: Any) -> None:
        if isinstance(value, list):
            return walk.each(self, value)
        if not isinstance(value, dict):
            return
        seen = set()
        for key, item in value.items():
            if not (name := fold(key)):
                walk.enter(key, unknown_field, item)
                continue
            if name in seen:
                walk.refuse("has one key in two spellings")
            seen.add(name)
            shape = self.known.get(name) or self.other or by_name(name) or searched
            if shape is not data and not (shape is searched and isinstance(item, str)):
                walk.enter(key, shape, item)


class Typed:
    """An object whose `type` says what it is. A version's date is ignored, and "-" stands for no type."""

    def __init__(self, known: Table, other: Shape | None = None) -> None:
        self.known, self.other = spread(known), other or unknown_type

    def add(self, known: Table) -> None:
        self.known |= spread(known)

    def __call__(self, walk: Walk, value: Any) -> None:
        if isinstance(value, list):
            return walk.each(self, value)
        if not isinstance(value, dict):
            return
        kind = value.get("type")
        spellings = [*map(fold, value)].count("type")
        if spellings > ("type" in value) or not (kind is None or isinstance(kind, str)):
            walk.refuse("has a type that is not text, or spells that key in another way")
        shape = self.known.get(kind or "-") or self.known.get(undated(kind or "")) or self.other
        shape(walk, value)


def both(*shapes: Shape) -> Shape:
    def shape(walk: Walk, value: Any) -> None:
        for one in shapes:
            one(walk, value)

    return shape


searched = Fields()  # for URLs and IDs, at any depth
# What a key means wherever a format does not say otherwise.
BY_NAME = spread(
    {
        "file_id file_ids": stored("file"),
        "vector_store_id vector_store_ids": stored("vector_store"),
        "container_id": stored("container"),
        "skill_id": stored("skill"),
        "connector_id tunnel_id": stored("connector"),
        "cached_content": stored("cache"),
        "previous_response_id previous_message_id previous_interaction_id": stored("response"),
        "file_search_store_names rag_corpus rag_corpora datastore": stored("corpus"),
        "api_key_secret api_key_secret_version service_account": stored("secret"),
        "pubsub_topic": stored("topic"),
        "server_url": mcp_server,
        "file_data": url_or_text,
        "schema json_schema input_schema output_schema response_schema response_json_schema": data,
        "parameters metadata user_metadata labels headers annotations": data,
        "parsed parsed_arguments parsed_output": data,  # SDKs add these to an answer, which is then sent back
    },
    fold,
)


@lru_cache(maxsize=MAX_FOLDED)
def by_name(name: str) -> Shape | None:
    is_url = name.endswith(("url", "urls", "uri", "uris", "uriprefix"))
    return BY_NAME.get(name) or (fetched if is_url else None)


def unknown_field(walk: Walk, value: Any) -> None:
    """A number or `false` names nothing, and turns nothing on."""
    if value is True or not isinstance(value, int | float):
        walk.add(Need("unknown", f"field/{inert(walk.key)}"))
        (by_name(fold(walk.key)) or searched)(walk, value)


def unknown_type(walk: Walk, value: dict[str, Any]) -> None:
    walk.add(Need("unknown", f"type/{inert(value.get('type') or 'none')}"))
    searched(walk, value)


class Call(Fields):
    """A whole body. A model call has only known fields. Any other request may hold calls at any depth."""

    def __init__(self, known: Table) -> None:
        super().__init__(known, self._other)

    def _other(self, walk: Walk, value: Any) -> None:
        (unknown_field if walk.is_model_call else by_name(fold(walk.key)) or self)(walk, value)


def add_tool(walk: Walk, kind: str, domains: Any = None) -> None:
    """One that the provider runs. `domains` is the list that the call limits it to, as it was sent."""
    name = inert(WORD_START.sub("_", undated(kind)).lower()) or "none"
    listed = isinstance(domains, list) and all(isinstance(one, str) and one.isascii() for one in domains)
    walk.add(Need("tool", name, domains=tuple(domains) if listed else ()))


def tool(kind: str) -> Shape:
    """A field that turns this tool on, whatever its value."""
    return lambda walk, _: add_tool(walk, kind)


def tool_by_type(walk: Walk, value: dict[str, Any]) -> None:
    add_tool(walk, value.get("type") or "")
    searched(walk, value)


def tool_by_key(walk: Walk, value: Any) -> None:
    add_tool(walk, walk.key)
    searched(walk, value)


def server_at(*keys: str, within: Shape) -> Shape:
    """A remote MCP server is decided by its address. With none under these keys, it is the tool `mcp`."""

    def shape(walk: Walk, value: Any) -> None:
        if isinstance(value, list):
            return walk.each(shape, value)
        address = [value.get(key) for key in keys] if isinstance(value, dict) else []
        if not any(isinstance(one, str) and one and not one.lower().startswith("data:") for one in address):
            add_tool(walk, "mcp")
        within(walk, value)

    return shape
