"""A service's `api`, and rules on what a model call asks for."""

import argparse
import json

import pytest

from fumehood import Policy
from fumehood.cli import check as command
from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy.matching import Rulebook


def api_of(**service):
    return Policy.from_dict({"services": {"a": service}}).services["a"].model_api


@pytest.mark.parametrize(
    ("host", "api"),
    {
        "API.anthropic.com.": "anthropic",
        "eu.api.openai.com": "openai",
        "chatgpt.com/backend-api/codex": "openai",
        "acme.openai.azure.com": "openai",
        "generativelanguage.googleapis.com": "gemini",
        "cloudcode-pa.googleapis.com": "gemini",
        "europe-west4-aiplatform.googleapis.com": "gemini",
        "storage.googleapis.com": None,
        "api.openai.com.example": None,
    }.items(),
)
def test_a_vendors_host_implies_its_api_unless_the_service_says_otherwise(host, api):
    assert api_of(url=f"https://{host}") == api
    assert api_of(url=f"https://{host}", api="none") is None
    assert api_of(url=f"https://{host}", api="gemini") == "gemini"


@pytest.mark.parametrize("name", ["anthropic", "openai", "gemini"])
def test_a_preset_that_is_moved_to_another_host_keeps_its_api(name):
    policy = Policy.from_dict({"include": f"preset:{name}", "services": {name: {"url": "https://a.test"}}})
    assert policy.services[name].model_api == name


@pytest.mark.parametrize(
    ("action", "resource", "remedy"),
    [
        ("model:tool", "github/web_search", "one of: gemini"),
        ("model:tool", "gemini/googleSearch", "snake case"),
        ("model:tool", "gemini/web_fetch_20250910", "no date"),
        ("model:fetch", "gemini/https://a.test/**", "no scheme"),
        ("model:stored", "gemini/file_1", "a kind and an ID"),
        ("model:search", "gemini/**", "model:tool"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(action, resource, remedy):
    rules = [{"effect": "deny", "action": action, "resource": resource}]
    with pytest.raises(PolicyError) as error:
        Policy.from_dict({"include": ["preset:gemini", "preset:github"], "rules": rules})
    assert remedy in error.value.remedy


def test_check_decides_a_calls_body_as_the_gateway_does(tmp_path, capsys):
    def check(action, resource, **attributes):
        command.check_arguments(parser := argparse.ArgumentParser())
        argv = ["--policy", str(file), action, resource, "--attributes", json.dumps(attributes)]
        command.check(parser.parse_args(argv))
        return json.loads(capsys.readouterr().out)

    (file := tmp_path / "p.toml").write_text('include = ["preset:gemini"]\n')
    call, search = ("http:POST", "gemini/v1beta/models/m:generateContent"), {"tools": {"googleSearch": {}}}
    assert check(*call, json={"contents": []})["effect"] == "allow"
    assert check("http:POST", "gemini/v1beta/cachedContents")["effect"] == "deny"
    assert check("model:tool", "other/google_search")["code"] == "no_service"
    denied = check(*call, json=search)
    assert denied["effect"] == "deny"
    file.write_text(file.read_text() + denied["remedy"].partition("\n")[2])
    assert (
        check(*call, json=search)["effect"]
        == check("model:tool", "gemini/google_search")["effect"]
        == "allow"
    )
    assert check(*call, json={"tools": {"urlContext": {}}})["effect"] == "deny"


@pytest.mark.parametrize(
    ("action", "resource", "name"),
    [("model:tool", "openai/web_search", "domains"), ("git:push", "code/a/refs/heads/b", "options")],
)
def test_an_attribute_that_a_call_lacks_is_absent(action, resource, name):
    def code(condition, attributes):
        rules = [{"effect": "allow", "action": action, "when": {name: condition}}]
        services = {"code": {"protocol": "git", "url": "https://git.test"}}
        policy = Policy.from_dict({"include": "preset:openai", "services": services, "rules": rules})
        return Rulebook(policy.rules).decide(Action(action, resource, attributes)).code

    assert (code("a", {name: ["a"]}), code("a", {})) == ("allowed", "no_rule")
    assert (code({"present": False}, {}), code({"present": False}, {name: ["a"]})) == ("allowed", "no_rule")
