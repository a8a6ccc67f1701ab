"""What a rule holds, the actions that it can name, and the checks that it can ever match."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from fumehood.errors import FumehoodError, PolicyError, UnsupportedError
from fumehood.policy.hosts import WEB_PORTS, host_pattern
from fumehood.policy.hours import DURING, During
from fumehood.policy.reader import (
    ListOf,
    MapOf,
    Shape,
    Table,
    boolean,
    expected,
    nearest,
    one_of,
    shown,
    text,
)

if TYPE_CHECKING:
    from fumehood.policy.schema import Policy

MAX_PATTERN = 4096  # the time to match grows with it
MAX_DEPTH = 64  # of an attribute's name
Effect = Literal["allow", "ask", "deny"]
Value = str | bool | int | float


class Kind(msgspec.Struct, frozen=True):
    """The actions that share the word before the colon."""

    verbs: tuple[str, ...]
    resource: Literal["host", "service", "tool", "path"]  # what its resources are, or start with
    fields: tuple[str, ...] = ()  # the roots under which the caller chooses the names; `only` governs these
    attributes: tuple[str, ...] = ()  # those with fixed names

    @property
    def roots(self) -> set[str]:
        return {*self.fields, *(name.partition(".")[0] for name in self.attributes)}


_METHODS = (
    "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PURGE SEARCH REPORT "
    "PROPFIND PROPPATCH MKCOL MKCALENDAR COPY MOVE LOCK UNLOCK LINK UNLINK MERGE ACL"
)
KINDS = {
    "net": Kind(("connect",), "host"),
    "http": Kind(
        tuple(_METHODS.split()), "service", ("query", "json", "form"), ("graphql.operation", "graphql.fields")
    ),
    "tool": Kind(("call",), "tool", ("args",)),
    "file": Kind(("write", "delete"), "path"),
}
LOCAL = ("tool", "file")  # the kinds that need no network
UNSUPPORTED_KINDS = ("git", "postgres", "aws", "mcp")
ACTIONS = tuple(f"{name}:{verb}" for name, kind in KINDS.items() for verb in kind.verbs)
TEXT_ROOTS = ("query", "form")  # these have no types and no nesting


class Condition(msgspec.Struct, frozen=True):
    """All that is stated must hold. `values` are alternatives."""

    values: tuple[Value, ...] = ()
    min: int | float | None = None
    max: int | float | None = None
    regex: str | None = None
    present: bool | None = None


class Rule(msgspec.Struct, frozen=True, kw_only=True):
    effect: Effect
    action: tuple[str, ...]
    name: str = ""
    resource: tuple[str, ...] | None = None
    when: dict[str, Condition] = {}
    only: tuple[str, ...] | None = None
    during: During | None = None


def rule_name(rule: Rule, index: int) -> str:
    return rule.name or f"rules[{index}]"


def covers(pattern: str, action: str) -> bool:
    return action.startswith(pattern[:-1]) if pattern.endswith("*") else action == pattern


def kinds_of(patterns: Iterable[str]) -> list[Kind]:
    heads = [pattern.removesuffix("*").partition(":")[0] for pattern in patterns]
    return [kind for name, kind in KINDS.items() if any(name.startswith(head) for head in heads)]


def action_pattern(value: object) -> str:
    pattern = text(value)
    if pattern in ACTIONS or any(covers(pattern, action) for action in ACTIONS):
        return pattern
    remedy = (
        "write net:connect, http: and a method in capitals, tool:call, file:write or file:delete; "
        "a final * matches the rest"
    )
    if pattern == "file:read":
        raise PolicyError("rules do not decide 'file:read'", "use read and hide, under [filesystem]")
    if pattern.partition(":")[0].removesuffix("*") in UNSUPPORTED_KINDS:
        raise UnsupportedError(f"{shown(pattern)} is not supported by this version of Fumehood", remedy)
    spellings = {action.lower(): action for action in ACTIONS}
    near = nearest(pattern, spellings)
    hint = f"; did you mean {spellings[near]!r}?" if near else ""
    raise PolicyError(f"{shown(pattern)} matches no known action{hint}", remedy)


def _name(value: object) -> str:
    name = text(value)
    if not name.strip() or len(name) > 200 or not name.isprintable():
        raise PolicyError("a name is 1 to 200 printable characters", 'write one such as "read-repo"')
    return name


def _pattern(value: object) -> str:
    pattern = text(value)
    if len(pattern) > MAX_PATTERN:
        raise PolicyError("is too long", f"keep it within {MAX_PATTERN} characters")
    return pattern


def number(value: object) -> int | float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise expected("a number", value, "write it without quotes")
    if not abs(value) < 2**63:
        raise PolicyError("the number is out of range", "write a finite number, smaller than 2^63")
    return value


def _value(value: object) -> Value:
    if isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return number(value)
    if not isinstance(value, str):
        raise expected("a string, a number, true or false", value, "for absence, write { present = false }")
    return _pattern(value)


def _regex(value: object) -> str:
    from fumehood.policy.patterns import Regex

    try:
        return Regex(_pattern(value)).source
    except ValueError as error:
        raise PolicyError(f"bad regex: {error}", "correct it, or use a pattern with *") from None


_TESTS = {"min": number, "max": number, "regex": _regex, "present": boolean}


def _condition(value: object) -> Condition:
    if isinstance(value, list | tuple | Mapping) and not value:
        raise PolicyError("the condition is empty", "give it a value, or remove it")
    if not isinstance(value, Mapping):
        return Condition(tuple(map(_value, value if isinstance(value, list | tuple) else [value])))
    for key in value:
        if key not in _TESTS:
            remedy = 'use min, max, regex or present, and quote a dotted name: { "json.title" = ... }'
            raise PolicyError(f"unknown key {shown(str(key))}", remedy)
    tests: dict[str, Any] = {key: _TESTS[key](item) for key, item in value.items()}
    if tests.get("present") is False and len(tests) > 1:
        raise PolicyError("an absent attribute meets no other test", "keep present = false alone")
    if tests.get("min", float("-inf")) > tests.get("max", float("inf")):
        raise PolicyError("min is more than max", "swap them")
    return Condition(**tests)


# The keys that a budget shares with a rule.
COVERAGE: dict[str, Shape] = {
    "name": _name,
    "action": ListOf(action_pattern),
    "resource": ListOf(_pattern),
    "when": MapOf(_pattern, _condition),
}
RULE = Table(
    Rule, {"effect": one_of("allow", "ask", "deny"), **COVERAGE, "only": ListOf(_pattern), "during": DURING}
)


def check_rules(policy: "Policy") -> None:
    """Refuses a repeated name, and any part of a rule that could never match."""
    names = set()
    for index, rule in enumerate(policy.rules):
        name = rule_name(rule, index)
        try:
            if name in names:
                raise PolicyError("another rule has this name", "give each rule a name of its own")
            names.add(name)
            check_rule(rule, policy)
        except FumehoodError as error:
            raise type(error)(f"rule {shown(name)}: {error.message}", error.remedy) from None


def check_rule(rule: Rule, policy: "Policy") -> None:
    if not rule.action:
        raise PolicyError("the list of actions is empty", 'name one, such as "http:GET"')
    if rule.resource == ():
        raise PolicyError("the list of resources is empty", "name one, or leave the key out to cover all")
    kinds = kinds_of(rule.action)
    meant = kinds
    if rule.action == ("*",) and policy.network.mode == "proxy" and policy.filesystem.mode != "staged":
        # Any text could name a tool or a file, which would hide a misspelt service.
        meant = [kind for name, kind in KINDS.items() if name not in LOCAL]
    for pattern in rule.resource or ("**",):
        errors = [error for kind in meant if (error := _resource_error(kind, pattern, rule, policy))]
        if len(errors) == len(meant):
            raise errors[-1]
    roots = [root for kind in kinds for root in kind.fields]
    fixed = ["tainted", *(name for kind in kinds for name in kind.attributes)]
    for name in (*rule.when, *(rule.only or ())):
        check_attribute(name, roots, fixed, within=name not in rule.when)
    if rule.only is None:
        return
    if not roots:
        raise PolicyError("its actions have no fields for `only` to limit", "remove `only`")
    if set(rule.only) & set(fixed):
        remedy = 'list what is sent, such as "json.query", and test the rest in `when`'
        raise PolicyError("`only` names an attribute that is not a field of the request", remedy)
    for name, condition in rule.when.items():
        near = (listed.removesuffix(".*") + "." for listed in rule.only)
        listed = any(f"{name}.".startswith(other) or other.startswith(f"{name}.") for other in near)
        if name not in fixed and condition.present is not False and not listed:
            raise PolicyError(f"`when` needs {shown(name)}, which `only` forbids", "add it to `only`")


def check_attribute(name: str, roots: list[str], fixed: list[str], within: bool = False) -> None:
    """With `within`, a final .* may stand for all that the attribute holds."""
    root, _, rest = name.partition(".")
    starred = "*" in (name.removesuffix(".*") if within else name)
    if name not in fixed and (root not in roots or not rest or starred or name.count(".") > MAX_DEPTH):
        remedy = "they have: " + ", ".join([*(f"{root}.NAME" for root in roots), *fixed])
        raise PolicyError(f"its actions have no attribute {shown(name)}", remedy)


def _resource_error(kind: Kind, pattern: str, rule: Rule, policy: "Policy") -> PolicyError | None:
    if kind.resource == "tool":
        named = pattern and pattern == pattern.strip()
        return None if named else PolicyError(f"{shown(pattern)} can match no tool", 'write "send_mail"')
    if kind.resource == "path":
        if not {"", ".", ".."} & set(pattern.split("/")) and not pattern.startswith("~/"):
            return None
        remedy = 'start at the workspace, with no ./ or .. and no / at either end; for a folder, "infra/**"'
        return PolicyError(f"{shown(pattern)} can match no file", remedy)
    if kind.resource == "host":
        try:
            host, port = host_pattern(pattern)
        except ValueError as error:
            return PolicyError(f"{shown(pattern)} is not a host: {error}", 'write "*.example.com:443"')
        if rule.effect != "deny" and (host, port) == ("localhost", "*"):
            return PolicyError("the ports of localhost are granted one by one", 'write "localhost:8080"')
        for name, service in policy.services.items() if rule.effect != "allow" else ():
            to = service.endpoint
            if to.host == host and to.port in (WEB_PORTS if port is None else (port,)):
                return PolicyError(
                    f"{shown(pattern)} is the service {name}, to which net:connect rules do not apply",
                    f'write action = "http:*" and resource = "{name}/**"; "HOST:*" covers the other ports',
                )
        return None
    from fumehood.policy.patterns import resource_pattern

    first, _, path = pattern.partition("/")
    wide = rule.effect != "allow"
    start = resource_pattern(first.partition("**")[0] + "*" * ("**" in first), wide)
    bases = {name: service.endpoint.path for name, service in policy.services.items() if start.matches(name)}
    if not bases:
        remedy = "start the resource with a service's name: " + ", ".join(policy.services)
        if not policy.services:
            remedy = "add a [services.NAME] table with a url, and start the resource with NAME"
        return PolicyError(f"{shown(pattern)} matches no service", remedy)
    if re.search(r"[?#\\]|(^|/)\.\.?(/|$)", path):
        remedy = (
            'a path has no ?, #, backslash or dot segment; test a query with when = { "query.NAME" = ... }'
        )
        return PolicyError(f"{shown(pattern)} can match no request", remedy)
    if not any(not base or _reaches(pattern, name + base, wide) for name, base in bases.items()):
        name, base = next(iter(bases.items()))
        whole = f"{name}{base}/{path}".removesuffix("/")
        message = f"{shown(pattern)} can match no request: every path of {name} starts with {shown(base)}"
        return PolicyError(message, f"write the whole path, such as {shown(whole)}")
    return None


def _reaches(pattern: str, base: str, wide: bool) -> bool:
    """Whether the pattern can match the base, or a path beneath it."""
    from fumehood.policy.matching import as_sent, readings
    from fumehood.policy.patterns import Budget, UnreadableError, resource_pattern

    try:
        sources = readings(pattern, Budget()) if wide else {as_sent(pattern)}
        for path in readings(base, Budget()) if wide else {as_sent(base)}:
            for source in sources:
                start, stars, _ = source.partition("**")
                segments = (start + stars).split("/")[: path.count("/") + 1]
                if resource_pattern("/".join(segments), wide).matches(path):
                    return True
    except UnreadableError:
        raise PolicyError(f"{shown(pattern)} takes too long to match", "write it more simply") from None
    return False
