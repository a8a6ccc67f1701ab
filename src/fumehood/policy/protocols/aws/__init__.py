"""`protocol = "aws"`: `aws:SERVICE:Operation`, by botocore's names, on `SERVICE/REGION/...`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.model import Action, Decision
from fumehood.policy.kinds import Equivalent, Kind
from fumehood.policy.protocols.http import FRONT, OverHttp
from fumehood.policy.reader import Shape, text_like
from fumehood.policy.rule_types import Rule
from fumehood.policy.services import Endpoint, Secret, matches_nothing, parse_url, plain_url

AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
AWS_SECRETS = (
    *AWS_KEYS,
    *("AWS_SECURITY_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
DOMAINS = ("amazonaws.com", "amazonaws.com.cn", "api.aws")
_region = text_like(r"[a-z][a-z0-9-]{0,62}", "{} is not a region", 'write one such as "eu-west-1"')


class AwsKind(Kind):
    name = "aws"
    fields = ("params",)
    literal = tightens = True

    def check_pattern(self, pattern: str) -> None:
        from fumehood.policy.protocols.aws.names import check_pattern

        check_pattern(pattern)

    def check_rule(self, rule: Rule) -> None:
        from fumehood.policy.protocols.aws.parameters import check_names

        check_names(rule)

    def check_field(self, name: str, patterns: Iterable[str]) -> None:
        if name.startswith("params."):
            from fumehood.policy.protocols.aws.parameters import check_parameter

            check_parameter(name, patterns)

    def implied_by(self, pattern: str) -> Iterable[str]:
        """A region or a bucket stands for what it holds, and a star in a key reaches as far as in IAM."""
        if len(parts := pattern.split("/", 3)) < 4:
            return [f"{pattern}/**"]
        return ["/".join([*parts[:3], re.sub(r"(?<!\*)\*(?!\*)", "**", parts[3])])]

    def equivalents(self, action: Action) -> Sequence[Equivalent]:
        from fumehood.policy.protocols.aws.effects import equivalents_of

        return equivalents_of(action)

    def wildcard_denial(self, action: Action) -> Decision | None:
        from fumehood.policy.protocols.aws.credentials import returns_credentials

        if not returns_credentials(action):
            return None
        reason = f"{action.name} hands out credentials, so a wildcard does not allow it"
        remedy = f'add a rule with action = "{action.name}"; what it returns works without the gateway'
        return Decision("deny", None, reason, "mints_credentials", remedy)

    def can_name(self, action: str) -> bool:
        return re.fullmatch(r"aws:[\w-]+:\w+", action) is not None


class AwsSettings(OverHttp, frozen=True, tag="aws"):
    """With no URL, it answers for all of AWS's own endpoints."""

    kind = AwsKind()
    keys: ClassVar[Mapping[str, Shape]] = {"url": plain_url, "region": _region}
    secret_sources = ("aws_profile",)
    fixed_variables = AWS_KEYS
    broker_variables = ("AWS_REGION", "AWS_DEFAULT_REGION")
    stored_keys = "AWS keys"
    front_modules = (FRONT, "fumehood.protocols.aws")
    broker_class = "fumehood.broker.services.aws.service:AwsService"

    region: str | None = None  #: the default region inside; default: yours, or "us-east-1"

    @property
    def broker_modules(self) -> tuple[str, ...]:
        own = ("credentials", "effects", "hosts" if self.url else "hosts:preload")
        catalogue = "fumehood.broker.services.aws.catalogue:by_signing_name"
        return (*super().broker_modules, *(f"{__name__}.{name}" for name in own), catalogue)

    @property
    def endpoint(self) -> Endpoint:
        return parse_url(self.url or "https://amazonaws.com")

    @property
    def domains(self) -> tuple[str, ...]:
        return () if self.url else DOMAINS

    def claims(self, host: str, port: int | None = None) -> bool:
        if self.url:
            return super().claims(host, port)
        from fumehood.policy.protocols.aws.hosts import places_of

        is_under = any(host.endswith(f".{domain}") for domain in DOMAINS)
        return port in (None, self.endpoint.port) and is_under and bool(places_of(host))

    def reserves(self, host: str, port: int) -> bool:
        """On a host that only an endpoint rule set names, the other service wins."""
        from fumehood.policy.protocols.aws.hosts import listed_places

        return not self.url and self.claims(host, port) and bool(listed_places(host))

    def secret_variables(self) -> list[str]:
        return list(AWS_SECRETS)

    def key_stores(self) -> list[str]:
        named = ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
        paths = ("~/.aws", "~/.aws/credentials", "~/.aws/config", "~/.boto", *map(os.environ.get, named))
        return [os.path.abspath(os.path.expanduser(path)) for path in paths if path]

    def completed(self) -> Self:
        secret = self.secret or Secret(env=AWS_KEYS[0])
        if not secret.aws_profile and secret.env not in AWS_KEYS[:2]:
            remedy = (
                'leave secret out to use the standard variables, or write secret = { aws_profile = "NAME" }'
            )
            raise PolicyError("AWS keys come from the standard variables or from a profile", remedy)
        if set(self.expose) - set(AWS_KEYS[:2]):
            raise PolicyError("the stand-in keys always go in AWS's standard variables", "remove expose")
        if self.endpoint.path:
            raise PolicyError(
                "the url of an AWS endpoint has no path", 'write it like "http://localhost:4566"'
            )
        return replace(self, secret=secret if secret.aws_profile else Secret(env=AWS_KEYS[0]))

    def resource_error(self, pattern: str, name: str, rule: Rule) -> PolicyError | None:
        region = [*pattern.split("/"), ""][1]
        starred = "*" in region or "**" in pattern.partition("/")[0]
        if starred or re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+|(aws-)?global|auto", region, re.IGNORECASE):
            return None
        remedy = f'the region comes second: "{name}/eu-west-1", or "{name}/*/BUCKET/**" for S3'
        return matches_nothing(pattern, remedy)

    @property
    def location(self) -> str:
        return self.url or "AWS's own endpoints"

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"expose": AWS_KEYS[:2], "region": self.region}
