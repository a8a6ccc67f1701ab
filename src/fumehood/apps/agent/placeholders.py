"""`{{name}}` in a profile's text, and `${VARIABLE:-default}` in its paths on the host."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.reader import did_you_mean

Data = TypeVar("Data")
YEAR_2100 = 4102444800  # so that no agent sets out to refresh its stand-in
SIGNATURE = "fumehood-stand-in-00"  # valid base64


def filled(data: Data, values: Mapping[str, str]) -> Data:
    """In every string and key. What is filled in is not searched again."""

    def value(found: re.Match[str]) -> str:
        if (name := found[1]) not in values:
            message = f"unknown placeholder {found[0]}{did_you_mean(name, values, '{{', '}}')}"
            raise PolicyError(message, f"here there are: {', '.join(values)}")
        return values[name]

    def fill(item: Any) -> Any:
        if isinstance(item, str):
            return re.sub(r"\{\{ ?(\w+) ?\}\}", value, item)
        if isinstance(item, dict):
            return {fill(key): fill(inner) for key, inner in item.items()}
        if isinstance(item, msgspec.Struct):
            return type(item)(**{name: fill(getattr(item, name)) for name in item.__struct_fields__})
        return type(item)(map(fill, item)) if isinstance(item, list | tuple) else item

    return cast(Data, fill(data))


def host_path(template: str, folder: str) -> str:
    """A relative path starts at `folder`, but one from a variable at the current one, as for the agent."""

    def value(found: re.Match[str]) -> str:
        given = os.path.expanduser(os.environ.get(found[1], ""))
        if found[1].startswith("XDG_") and not given.startswith("/"):  # its specification has that ignored
            given = ""
        if given:
            return os.path.abspath(given) if not found.start() else given
        return "/nonexistent" if found[2] is None else found[2]

    return os.path.join(folder, os.path.expanduser(re.sub(r"\$\{(\w+)(?::-([^{}]*))?\}", value, template)))


def token_with(claims: Mapping[str, Any]) -> str:
    """Shaped like a JSON Web Token, for agents that read their login's claims. It opens nothing."""
    header, body = {"alg": "RS256", "typ": "JWT"}, {"exp": YEAR_2100, **claims}
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in (header, body))
    return ".".join([*parts, SIGNATURE]).replace("=", "")
