"""`include = ["preset:NAME"]`: ready-made parts of a policy."""

from typing import Any

from fumehood.policy.document import Part
from fumehood.policy.protocols.http import GITHUB_FIELDS
from fumehood.policy.reader import one_of

INDEXES = ("pip", "npm", "cargo")
SERVICES: dict[str, dict[str, Any]] = {
    "github": {
        "url": "https://api.github.com",
        "secret": {"env": "GITHUB_TOKEN"},
        "expose": ["GITHUB_TOKEN", "GH_TOKEN"],
        "hide_fields": list(GITHUB_FIELDS),
    },
    "anthropic": {
        "url": "https://api.anthropic.com",
        "api": "anthropic",
        "secret": {"env": "ANTHROPIC_API_KEY"},
        "headers": {"x-api-key": "{secret}"},
        "expose": ["ANTHROPIC_API_KEY"],
    },
    "openai": {
        "url": "https://api.openai.com",
        "api": "openai",
        "secret": {"env": "OPENAI_API_KEY"},
        "expose": ["OPENAI_API_KEY"],
    },
    "gemini": {
        "url": "https://generativelanguage.googleapis.com",
        "api": "gemini",
        "secret": {"env": "GEMINI_API_KEY"},
        "headers": {"x-goog-api-key": "{secret}"},
        "expose": ["GEMINI_API_KEY"],
    },
}
GEMINI_METHODS = (
    "generateContent",
    "streamGenerateContent",
    "countTokens",
    "embedContent",
    "batchEmbedContents",
)
# Asking a model, and nothing that manages the account or what is stored in it.
INFERENCE = {
    "anthropic": ("v1/messages", "v1/messages/count_tokens"),
    "openai": ("v1/responses", "v1/chat/completions", "v1/completions", "v1/embeddings"),
    "gemini": tuple(f"v1*/models/*:{method}" for method in GEMINI_METHODS),
}
# GraphQL can return a field under another name, which `hide_fields` would miss.
CLONE_TOKEN = {
    "name": "preset:github",
    "effect": "deny",
    "action": "http:POST",
    "resource": ["github/graphql", "github/api/graphql"],
    "when": {"graphql.fields": ["tempCloneToken"]},
}


def preset(name: str) -> Part:
    name = one_of(*INDEXES, "apt", *SERVICES)(name)
    if name == "apt":
        from fumehood.policy.apt import apt_preset

        return apt_preset()
    if name in INDEXES:
        from fumehood.policy.indexes import index_preset

        return index_preset(name, may_use_image=True)
    data: dict[str, Any] = {"services": {name: SERVICES[name]}}
    if paths := [f"{name}/{path}" for path in INFERENCE.get(name, ())]:
        data["rules"] = [
            {"name": f"preset:{name}", "effect": "allow", "action": "http:POST", "resource": paths}
        ]
    if name == "github":
        data["rules"] = [CLONE_TOKEN]
    return Part(data, lambda key: f"preset:{name}: ", "/")
