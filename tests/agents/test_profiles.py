"""What the shipped profiles allow and which login they take. A shell plays the agent."""

import json
from pathlib import Path

import pytest
from agent_logins import ANTHROPIC, GOOGLE, OPENAI, OPENCODE_FILE, SUBSCRIPTIONS, TOKEN, Login

PROXY = "proxy.example.com"
ANNOUNCEMENT = "raw.githubusercontent.com/openai/codex/main/announcement_tip.toml"
CODE_ASSIST = "cloudcode-pa.googleapis.com/v1internal"


@pytest.fixture(autouse=True)
def _agents(user):
    for name in SUBSCRIPTIONS:
        (user.bin / name).write_text('#!/bin/sh\nfor last; do :; done; eval "$last"\n')
        (user.bin / name).chmod(0o755)


def post(*places):
    return "; ".join(f"curl -s --json '{{}}' https://{place}" for place in places) + "; true"


def reached(api):
    return [request.headers["host"] + request.path for request in api.requests]


def questions(user):
    return [event["resource"] for event in user.events() if event.get("status") == "asked"]


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        (
            "claude",
            f"{ANTHROPIC}/v1/messages/count_tokens",
            [
                f"{ANTHROPIC}/{path}"
                for path in ("api/oauth/claude_cli/create_api_key", "v1/sessions", "v1/files")
            ],
        ),
        (
            "codex",
            "chatgpt.com/backend-api/codex/responses/compact",
            [
                "auth.openai.com/oauth/token",
                *(
                    f"chatgpt.com/backend-api/{path}"
                    for path in ("wham/tasks", "wham/settings/user", "conversation")
                ),
                "chatgpt.com/backend-api/wham/rate-limit-reset-credits/consume",
            ],
        ),
        (
            "gemini",
            f"{CODE_ASSIST}:countTokens",
            [
                *(f"{CODE_ASSIST}:{call}" for call in ("onboardUser", "setCodeAssistGlobalUserSetting")),
                *(f"oauth2.googleapis.com/{path}" for path in ("token", "revoke")),
            ],
        ),
        (
            "opencode",
            "chatgpt.com/backend-api/codex/responses",
            ["auth.openai.com/oauth/token", "chatgpt.com/backend-api/wham/tasks"],
        ),
    ],
    ids=list(SUBSCRIPTIONS),
)
def test_a_subscription_asks_a_model_and_leaves_the_account_alone(user, api, name, allowed, refused):
    api.routes.clear()
    user.sign_in(SUBSCRIPTIONS[name])
    user.headless(name, post(allowed, *refused))
    assert reached(api) == [allowed]
    assert api.requests[0].headers["authorization"].endswith(TOKEN)
    assert not questions(user)


def claude_settings(**settings):
    return {".claude/settings.json": settings}


OTHER_SERVER = f"https://{PROXY}/x"
OPENCODE_PROXY = {"provider": {"google": {"options": {"baseURL": OTHER_SERVER}}}}
LOGINS = {
    "claude-bearer": (
        "/x/v1/messages",
        Login(
            PROXY,
            "authorization",
            files=claude_settings(env={"ANTHROPIC_AUTH_TOKEN": TOKEN, "ANTHROPIC_BASE_URL": OTHER_SERVER}),
        ),
    ),
    "claude-helper": (
        "/v1/messages",
        Login(ANTHROPIC, "x-api-key", files=claude_settings(apiKeyHelper="cat ~/key") | {"key": TOKEN}),
    ),
    "claude-console": (
        "/v1/messages",
        Login(ANTHROPIC, "x-api-key", files={".claude.json": {"primaryApiKey": TOKEN}}),
    ),
    "codex-stored": (
        "/v1/responses",
        Login(OPENAI, "authorization", files={".codex/auth.json": {"OPENAI_API_KEY": TOKEN}}),
    ),
    "codex-proxy": (
        "/x/responses",
        Login(
            PROXY,
            "authorization",
            {"CODEX_API_KEY": TOKEN},
            {".codex/config.toml": f'openai_base_url = "{OTHER_SERVER}"'},
        ),
    ),
    "gemini-chosen": (
        "/v1beta/models/m:generateContent",
        Login(
            GOOGLE,
            "x-goog-api-key",
            {"GEMINI_API_KEY": TOKEN},
            {".gemini/settings.json": {"security": {"auth": {"selectedType": "gemini-api-key"}}}}
            | SUBSCRIPTIONS["gemini"].files,
        ),
    ),
    "opencode-own-settings": (
        "/x/models/m:generateContent",
        Login(
            PROXY,
            "x-goog-api-key",
            {"GEMINI_API_KEY": TOKEN, "OPENCODE_CONFIG": "~/work.json"},
            {"work.json": OPENCODE_PROXY},
        ),
    ),
    "opencode-proxy": (
        "/x/models/m:generateContent",
        Login(
            PROXY,
            "x-goog-api-key",
            files={
                OPENCODE_FILE: {"google": {"type": "api", "key": TOKEN}},
                ".config/opencode/opencode.json": OPENCODE_PROXY,
            },
        ),
    ),
}


@pytest.mark.parametrize("case", LOGINS)
def test_a_key_goes_where_the_agent_itself_would_send_it(user, api, case):
    path, login = LOGINS[case]
    api.routes.clear()
    user.sign_in(login)
    user.headless(case.partition("-")[0], post(login.host + path))
    assert reached(api) == [login.host + path]
    assert api.requests[0].headers[login.header].endswith(TOKEN)


@pytest.mark.parametrize(
    ("name", "env", "files", "words"),
    [
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, "Amazon Bedrock"),
        ("claude", {"ANTHROPIC_BASE_URL": OTHER_SERVER}, {}, "another server"),
        ("codex", {}, {".codex/config.toml": 'model_provider = "azure"'}, "another provider"),
        ("codex", {"OPENAI_BASE_URL": OTHER_SERVER}, {}, "another server"),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, {}, "Vertex AI"),
    ],
)
def test_code_meant_for_another_provider_does_not_go_to_the_vendor(user, name, env, files, words):
    user.sign_in(SUBSCRIPTIONS[name])
    user.sign_in(Login("", "", env, files))
    assert words in user.headless(name, "true", status=125)


def test_a_download_is_no_question_but_the_rest_of_its_host_is(user, api):
    user.sign_in(SUBSCRIPTIONS["codex"])
    user.policy.write_text(
        json.dumps(json.loads(user.policy.read_text()) | {"approvals": {"timeout": "0.1s"}})
    )
    other = "raw.githubusercontent.com/acme/app/main/install.sh"
    both = f"curl -s https://{ANNOUNCEMENT} https://{other}; true"

    user.headless("codex", both)
    assert (reached(api), len(questions(user))) == ([ANNOUNCEMENT], 1)
    assert TOKEN not in str(api.requests[0].headers)

    for options, expected in (
        (["--allow", "raw.githubusercontent.com"], [ANNOUNCEMENT, other]),
        (["--unlisted", "deny"], []),
    ):
        api.requests.clear()
        user.headless("codex", both, options=options)
        assert (reached(api), questions(user)) == (expected, [])


@pytest.mark.parametrize(
    ("example", "variable", "call"),
    [
        ("codex.toml", "OPENAI_API_KEY", f"{OPENAI}/v1/chat/completions"),
        ("claude-code.toml", "ANTHROPIC_API_KEY", f"{ANTHROPIC}/v1/messages"),
    ],
)
def test_an_example_policy_asks_a_model_and_does_nothing_else(user, api, example, variable, call):
    api.routes.clear()
    user.env[variable] = TOKEN
    include = [str(Path(__file__).parents[2] / "examples/agents" / example)]
    user.policy.write_text(json.dumps(json.loads(user.policy.read_text()) | {"include": include}))
    script = "env; " + post(call, call.partition("/")[0] + "/v1/files")
    assert TOKEN not in user.fumehood("run", "--policy", user.policy, "--", "sh", "-c", script)
    assert reached(api) == [call]
    assert TOKEN in str(api.requests[0].headers)
