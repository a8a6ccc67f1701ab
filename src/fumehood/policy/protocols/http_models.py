"""An HTTP service's `api`, and the `model:` actions: what a model call asks its provider to do."""

import re
from collections.abc import Mapping

from fumehood.errors import PolicyError
from fumehood.policy.kinds import Kind, whole_service
from fumehood.policy.patterns import resource_pattern
from fumehood.policy.reader import shown
from fumehood.policy.rule_types import Rule, covers
from fumehood.policy.services import Service, matches_nothing

NO_API = "none"
# The vendors' own hosts. Compiled on first use.
HOSTS = {
    "anthropic": r"api\.anthropic\.com",
    "openai": r"(.+\.)?api\.openai\.com|chatgpt\.com|chat\.openai\.com"
    r"|.+\.(openai|services\.ai|cognitiveservices)\.azure\.(com|us|cn)|.+\.api\.cognitive\.microsoft\.com",
    "gemini": r"(.+-)?(generativelanguage|cloudcode-pa|aiplatform)(\..+)?\.googleapis\.com",
}
# By verb: what a resource must not hold after the service's name, and what to write.
_ADDRESS = (
    r"[?#\\]|^[^/]*[A-Z:]",
    'write HOST/PATH in lower case, with no scheme, port or query: "{}/a.com/**"',
)
MISTAKES = {
    "tool": (r"^$|[A-Z]|_20[\d_]{6,8}$", 'write its type in snake case, with no date: "{}/web_search"'),
    "fetch": _ADDRESS,
    "mcp": _ADDRESS,
    "stored": (r"^[^/*]*$", 'write a kind and an ID, such as "{}/file/*"'),
    "unknown": (r"^[^/*]*$", 'write it as the denial does, such as "{}/field/NAME"'),
}


def implied_api(host: str) -> str | None:
    return next((api for api, hosts in HOSTS.items() if re.fullmatch(hosts, host)), None)


class ModelKind(Kind):
    name, verbs = "model", tuple(MISTAKES)
    attributes = ("field", "url", "domains")
    url_paths = True

    def implied_by(self, pattern: str) -> list[str]:
        """A host stands for its paths."""
        return whole_service(pattern) or [f"{pattern}/**"]

    def services(self, services: Mapping[str, Service]) -> list[str]:
        """The names of those that have these actions."""
        return [name for name, service in services.items() if getattr(service, "model_api", None)]

    def resource_error(self, pattern: str, rule: Rule, services: Mapping[str, Service]) -> PolicyError | None:
        first, _, rest = pattern.partition("/")
        start = resource_pattern(first.partition("**")[0] + "*" * ("**" in first), rule.effect != "allow")
        names = self.services(services)
        if not any(map(start.matches, names)):
            return PolicyError(f"{shown(pattern)} matches no service with an api", self.naming_remedy(names))
        if "**" in first or (not rest and rule.effect != "allow"):
            return None
        verbs = [verb for verb in self.verbs if any(covers(one, f"model:{verb}") for one in rule.action)]
        if all(re.search(MISTAKES[verb][0], rest) for verb in verbs):
            return matches_nothing(pattern, MISTAKES[verbs[0]][1].format(first))
        return None

    def naming_remedy(self, names: list[str]) -> str:
        if names:
            return "start the resource with one of: " + ", ".join(names)
        return 'include a preset such as "preset:openai", or add api = "openai" or the like to a service'


MODEL = ModelKind()
