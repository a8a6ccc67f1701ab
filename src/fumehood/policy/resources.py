"""Refuses a resource pattern that no action of its rule could match."""

import re
from typing import TYPE_CHECKING

from fumehood.errors import PolicyError
from fumehood.policy.kinds import HTTP, NET, Kind
from fumehood.policy.protocols import PROTOCOLS
from fumehood.policy.reader import shown
from fumehood.protocols.hosts import WEB_PORTS, host_pattern

if TYPE_CHECKING:
    from fumehood.policy.rules import Rule
    from fumehood.policy.schema import Policy


def check_resource(pattern: str, kinds: list[Kind], rule: "Rule", policy: "Policy") -> None:
    """It is enough that the pattern suits one of the kinds."""
    # Beside tool:call it would pass for a tool's name, and hold nothing back.
    if re.match("(?i)https?://", pattern) and (NET in kinds or HTTP in kinds):
        remedy = "write a host for net:connect; for a path, define a service and write NAME/PATH"
        raise PolicyError("the resource is a URL, which is not a host and matches no service", remedy)
    errors = [_local_error(kind, pattern, rule, policy) for kind in kinds if kind.resource != "service"]
    if all(errors) and (spoken := [name for name, row in PROTOCOLS.items() if row.kind in kinds]):
        errors.append(_service_error(spoken, pattern, rule, policy))
    if all(errors) and errors[-1]:
        raise errors[-1]


def _local_error(kind: Kind, pattern: str, rule: "Rule", policy: "Policy") -> PolicyError | None:
    if kind.resource == "tool":
        named = pattern and pattern == pattern.strip()
        return None if named else PolicyError(f"{shown(pattern)} can match no tool", 'write "send_mail"')
    if kind.resource == "path" and rule.effect != "allow":
        from fumehood.policy.file_rules import check_file_pattern

        try:
            check_file_pattern(pattern)
        except PolicyError as refusal:
            return refusal
    elif kind.resource == "path":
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
                    f'write action = "{service.protocol}:*" and resource = "{name}/**"; '
                    '"HOST:*" covers the other ports',
                )
    return None


def _service_error(spoken: list[str], pattern: str, rule: "Rule", policy: "Policy") -> PolicyError | None:
    from fumehood.policy.patterns import resource_pattern

    first = pattern.partition("/")[0]
    start = resource_pattern(first.partition("**")[0] + "*" * ("**" in first), rule.effect != "allow")
    named = {name: service for name, service in policy.services.items() if start.matches(name)}
    fitting = {name: service for name, service in named.items() if service.protocol in spoken}
    if not fitting:
        if first in named:
            protocol = named[first].protocol
            message = f"the service {first} speaks {protocol}, so it has no {' or '.join(spoken)} actions"
            return PolicyError(message, f"name actions that start with {protocol}:, or another service")
        if names := [name for name, service in policy.services.items() if service.protocol in spoken]:
            remedy = "start the resource with a service's name: " + ", ".join(names)
        else:
            key = "a url" if spoken[0] == "http" else f'protocol = "{spoken[0]}"'
            remedy = f"add a [services.NAME] table with {key}, and start the resource with NAME"
        return PolicyError(f"{shown(pattern)} matches no service", remedy)
    errors = [
        SHAPES[service.protocol](pattern, name, service.endpoint.path, rule)
        for name, service in fitting.items()
    ]
    return errors[0] if all(errors) else None


def _never(pattern: str, remedy: str) -> PolicyError:
    return PolicyError(f"{shown(pattern)} can match no request", remedy)


def _http(pattern: str, name: str, base: str, rule: "Rule") -> PolicyError | None:
    path = pattern.partition("/")[2]
    if re.search(r"[?#\\]|(^|/)\.\.?(/|$)", path):
        remedy = (
            'a path has no ?, #, backslash or dot segment; test a query with when = { "query.NAME" = ... }'
        )
        return _never(pattern, remedy)
    if base and not _reaches(pattern, name + base, rule.effect != "allow"):
        whole = f"{name}{base}/{path}".removesuffix("/")
        message = f"{shown(pattern)} can match no request: every path of {name} starts with {shown(base)}"
        return PolicyError(message, f"write the whole path, such as {shown(whole)}")
    return None


def _git(pattern: str, name: str, base: str, rule: "Rule") -> PolicyError | None:
    if re.search(r"\.git(/|$)", pattern.partition("/refs/")[0]):
        return _never(pattern, "leave .git out of the repository's name")
    by_ref = all(action.startswith(("git:p", "git:d")) for action in rule.action)
    if by_ref and "**" not in pattern and not re.search(r"/(refs|[^/]*\*[^/]*)/", pattern):
        return _never(pattern, f"end it with the full ref, such as {shown(pattern + '/refs/heads/*')}")
    if "/" not in pattern and "**" not in pattern:
        return _never(pattern, f'name a repository, or write "{name}/**"')
    return None


def _postgres(pattern: str, name: str, base: str, rule: "Rule") -> PolicyError | None:
    table = pattern.partition("/")[2]
    if table.count(".") > 1 or re.search(r'(^|\.)"[^"]*"($|\.)', table):
        remedy = (
            "write SERVICE/schema.name, with no quotes and %2E for a dot in a name; a column goes in `when`"
        )
        return _never(pattern, remedy)
    if "**" in pattern or "." in table or "*" in table:
        return None
    return _never(pattern, f"give the schema too, such as {shown(f'{name}/public.' + (table or '*'))}")


def _aws(pattern: str, name: str, base: str, rule: "Rule") -> PolicyError | None:
    region = [*pattern.split("/"), ""][1]
    starred = "*" in region or "**" in pattern.partition("/")[0]
    if starred or re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+|(aws-)?global|auto", region, re.IGNORECASE):
        return None
    return _never(pattern, f'the region comes second: "{name}/eu-west-1", or "{name}/*/BUCKET/**" for S3')


def _mcp(pattern: str, name: str, base: str, rule: "Rule") -> PolicyError | None:
    named = pattern.partition("/")[2] or "**" in pattern
    return None if named else _never(pattern, f'name a tool, or write "{name}/**"')


SHAPES = {"http": _http, "git": _git, "postgres": _postgres, "aws": _aws, "mcp": _mcp}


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
