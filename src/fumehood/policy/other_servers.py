"""Keeps a key from its vendor when a variable such as OPENAI_BASE_URL says that it is for another server."""

import re
from collections.abc import Collection, Mapping

from fumehood.errors import PolicyError, SetupError
from fumehood.policy.presets import SERVICES
from fumehood.policy.services import Service, parse_url

ENDINGS = ("BASE_URL", "API_BASE", "API_URL")


def check_presets(services: Mapping[str, Service], environ: Mapping[str, str]) -> None:
    """Of the services that send a preset's variable to that preset's server."""
    usual = {(preset["url"], preset["secret"]["env"]) for preset in SERVICES.values()}
    for name, service in services.items():
        if service.secret and (service.url, service.secret.env) in usual:
            check_server(name, service, environ)


def check_server(
    name: str, service: Service, environ: Mapping[str, str], known: Collection[str] = ()
) -> None:
    """`known` variables are taken care of elsewhere. No URL of theirs is shown: it may hold a password."""
    key = (service.secret and service.secret.env) or ""
    if not (environ.get(key) and (found := re.fullmatch(r"(.+?)_(API_KEY|AUTH_TOKEN|TOKEN)", key))):
        return
    for variable in (f"{start}{found[1]}_{end}" for start in ("", "GOOGLE_") for end in ENDINGS):
        if variable not in known and (url := environ.get(variable, "").strip()) and not is_at(service, url):
            raise SetupError(
                f"{key} would go to {service.url}, but {variable} names another server",
                f"unset {variable}; or make that server the url of services.{name}, and add --env {variable}",
            )


def is_at(service: Service, url: str) -> bool:
    """Whether they have the same host and port."""
    try:
        other = parse_url(url)
    except PolicyError:
        return False
    return (other.host, other.port) == (service.endpoint.host, service.endpoint.port)
