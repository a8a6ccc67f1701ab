"""Chooses among an agent's logins, in the order in which the agent itself would."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fumehood.apps.agent.base_url import moved, with_variable
from fumehood.apps.agent.catalogue import Agent
from fumehood.apps.agent.placeholders import filled, token_with
from fumehood.apps.agent.profile import BaseUrl, Login, SeedFile
from fumehood.apps.agent.settings import HostSettings
from fumehood.errors import PolicyError, SetupError
from fumehood.policy import Policy
from fumehood.policy.other_servers import check_server, is_at
from fumehood.policy.reader import did_you_mean, errors_at, shown
from fumehood.policy.schema import read_layer
from fumehood.policy.services import Secret, Service, parse_url

UNKNOWN = "unknown"  # for a value that the host lacks, so that the rest of the login can still be checked


class Candidate:
    """One login of a profile, as this host has it."""

    def __init__(self, agent: Agent, index: int, host: HostSettings, places: Mapping[str, str]) -> None:
        self.agent, self.host, self.places, self.key = agent, host, places, f"logins[{index}]"
        self.login: Login = agent.profile.logins[index]
        self.title = self.login.title or self.login.name
        self.base_url = ""  # the user's own, once `lacks` has found one
        self.stated_url = ""  # likewise, but from the user's policy, which moves the service itself
        self.fill(dict.fromkeys(self.login.values, UNKNOWN))
        self.secrets()  # a mistake in any login shows at once, and not on the day that it is chosen

    def fill(self, found: Mapping[str, str]) -> None:
        login, values = self.login, {**self.places, **found}
        if login.base_url:
            values["base_url"] = self.base_url or self.stated_url or login.base_url.replaces
        with errors_at(self.agent.place(self.key)):
            values["jwt"] = token_with(filled(login.claims, values))
            self.stand_in = values["stand_in"] = filled(login.stand_in, values)
            self.args: tuple[str, ...] = filled(login.args, values)
            self.files: tuple[SeedFile, ...] = filled(login.files, values)
            self.data = self.with_host_paths(filled(login.policy, values))

    def with_host_paths(self, data: dict[str, Any]) -> dict[str, Any]:
        services = data.get("services")
        for service in services.values() if isinstance(services, dict) else ():
            secret = service.get("secret") if isinstance(service, dict) else None
            if isinstance(secret, dict) and isinstance(secret.get("file"), str):
                secret["file"] = self.host.path(secret["file"])
        return data

    def on_top_of(self, below: Policy) -> Policy:
        policy = read_layer(self.agent.policy_part(self.data, f"{self.key}.policy"), below)
        own = {n: one for n, one in policy.services.items() if one.secret and one != below.services.get(n)}
        services = {name: replace(one, stand_in=self.stand_in) for name, one in own.items()}
        policy = replace(policy, services=policy.services | services)
        if (base := self.login.base_url) and base.service not in policy.services:
            message = f"{self.agent.place(self.key)}.base_url.service: there is no {shown(base.service)}"
            raise PolicyError(message, "name a service of this login")
        if base and base.variable and self.stated_url:
            return with_variable(policy, base.variable, self.stated_url)
        return policy

    def at_base_url(self, policy: Policy) -> Policy:
        """Comes after the user's policy, which may include the same preset and so the vendor's URL again."""
        base = self.login.base_url
        return moved(policy, base, self.base_url) if base and self.base_url else policy

    def secrets(self) -> dict[str, Secret]:
        return {name: service.secret for name, service in self.services().items() if service.secret}

    def services(self) -> dict[str, Service]:
        """Those that this login adds or changes."""
        with errors_at(self.agent.place("policy")):
            data = filled(self.agent.profile.policy, self.places)
        common = read_layer(self.agent.policy_part(data, "policy"), Policy())
        services = self.on_top_of(common).services.items()
        return {name: one for name, one in services if one != common.services.get(name)}

    def applies(self) -> bool:
        return all(map(self.host.holds, self.login.when)) and not any(map(self.host.holds, self.login.unless))

    def lacks(self, user: Policy) -> str:
        """What the host lacks for it, or "". The user's policy may give its services other secrets."""
        found = {}
        for name, setting in self.login.values.items():
            if (value := self.host.value(setting) or setting.default) is None:
                return f"there is no {self.host.name(setting)}"
            found[name] = value
        self.fill(found)
        own = (secret for name, secret in self.secrets().items() if name not in _secrets_of(user))
        if problem := next(filter(None, map(self.missing, own)), ""):
            return problem
        if self.login.base_url:
            self.find_server(user, self.login.base_url)
        self.check_servers(user)
        self.fill(found)
        return ""

    def missing(self, secret: Secret) -> str:
        if secret.env and not os.environ.get(secret.env, "").strip():
            return f"{secret.env} is not set"
        if secret.file and not self.host.field(secret.file, secret.field):
            return f"{secret.file} has no login"
        if secret.command and "/" not in (program := secret.command[0]) and not shutil.which(program):
            return f"{program} is not on PATH"
        return ""

    def check_servers(self, user: Policy) -> None:
        """Even a profile that does not know of ACME_BASE_URL must not send ACME_API_KEY elsewhere."""
        known = [one.env or "" for one in self.login.base_url.settings] if self.login.base_url else []
        for name, service in self.services().items():
            if not (self.base_url or (name in user.services and user.services[name].url)):
                check_server(name, service, os.environ, known)

    def find_server(self, user: Policy, base: BaseUrl) -> None:
        """The user's policy decides, if it names another server, or the usual one for another secret."""
        theirs = user.services.get(base.service)
        if not (theirs and theirs.url):
            self.find_base_url(base)
        elif not is_at(theirs, base.replaces):
            path = "" if theirs.endpoint.path else parse_url(base.replaces).path
            self.stated_url = theirs.url.removesuffix("/") + path
        elif theirs.secret in (None, self.secrets().get(base.service)):
            self.find_base_url(base)

    def find_base_url(self, base: BaseUrl) -> None:
        for setting in base.settings:
            if url := self.host.value(setting):
                if setting.upward and url.removesuffix("/") == base.replaces:
                    continue  # nor may such a file lead a proxy's key back to the vendor
                if setting.upward:
                    variable = next((one.env for one in base.settings if one.env), None)
                    raise SetupError(
                        f"{self.host.name(setting)} names another server for the key, "
                        "and a workload could have written that file",
                        f"if the key is for that server, name it in {variable or 'your policy'}; "
                        "otherwise remove the line",
                    )
                with errors_at(self.host.name(setting)):
                    parse_url(url)
                self.base_url = url.removesuffix("/")
                return


def choose(candidates: list[Candidate], wanted: list[str], user: Policy) -> list[Candidate]:
    """The first usable login of each provider; or exactly those that are `wanted`."""
    if wanted:
        return [_named(candidates, name, user) for name in dict.fromkeys(wanted)]
    chosen: dict[str, Candidate] = {}
    for candidate in _in_order(candidates, _secrets_of(user)):
        if candidate.login.provider not in chosen and candidate.applies():
            _check_supported(candidate)
            if not candidate.lacks(user):
                chosen[candidate.login.provider] = candidate
    if candidates and not chosen:
        ways = dict.fromkeys(filter(None, (one.login.how for one in candidates if not one.login.refuse)))
        agent = candidates[0].agent
        raise SetupError(
            f"{agent.title} has no login here", "; or ".join(ways) or f"see {agent.document.name}"
        )
    return list(chosen.values())


def _secrets_of(policy: Policy) -> dict[str, Secret]:
    return {name: service.secret for name, service in policy.services.items() if service.secret}


def _in_order(candidates: list[Candidate], replaced: Mapping[str, Secret]) -> list[Candidate]:
    """A secret that the user's policy gives a service is a key, so the login for a plain key comes first."""

    def rank(candidate: Candidate) -> int:
        pairs = [(own, replaced[name]) for name, own in candidate.secrets().items() if name in replaced]
        if any(own.env and own.env == theirs.env for own, theirs in pairs):
            return 0
        if any(theirs.field and theirs.field == own.field for own, theirs in pairs):
            return 0
        return 1 if any((own.env or "").endswith("_API_KEY") for own, _ in pairs) else 2

    return sorted(candidates, key=rank) if replaced else candidates


def _named(candidates: list[Candidate], name: str, user: Policy) -> Candidate:
    """Its `when` is waived, since the user has chosen. Its `unless` may guard where the key goes."""
    by_name = {one.login.name: one for one in candidates if not one.login.refuse}
    if (found := by_name.get(name)) is None:
        remedy = f"choose from: {', '.join(by_name)}" if by_name else "leave --login out"
        raise PolicyError(f"no login is named {shown(name)}{did_you_mean(name, by_name)}", remedy)
    if against := next(filter(found.host.holds, found.login.unless), None):
        message = f"the login {name} does not go with {found.host.name(against)}"
        raise SetupError(message, "unset that, or choose another login")
    if problem := found.lacks(user):
        raise SetupError(f"the login {name} cannot be used: {problem}", found.login.how or "choose another")
    return found


def _check_supported(candidate: Candidate) -> None:
    if remedy := candidate.login.refuse:
        causes = " and ".join(map(candidate.host.name, candidate.login.when))
        raise SetupError(f"{candidate.agent.title} is set to use {candidate.title}, by {causes}", remedy)
