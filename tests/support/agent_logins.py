"""Made-up logins, as the coding agents keep them."""

import base64
import json
from typing import NamedTuple

TOKEN, REFRESH = "fake-4Hn8sWq1Zc6Vb3Ty9Lm2Xk7R", "fake-refresh-Jd5Pq0Ge8Uw2Na"
EXPIRY = 4_000_000_000


def jwt(**claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return ".".join([*(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts), TOKEN])


class Login(NamedTuple):
    """What the user has, and where its token belongs."""

    host: str
    header: str
    env: dict = {}  # noqa: RUF012
    files: dict = {}  # noqa: RUF012


ANTHROPIC, OPENAI, GOOGLE = "api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com"
CLAUDE_LOGIN = {
    "accessToken": TOKEN,
    "refreshToken": REFRESH,
    "expiresAt": EXPIRY * 1000,
    "scopes": ["user:inference", "user:profile"],
    "subscriptionType": "max",
}
CODEX_LOGIN = {
    "id_token": jwt(**{"https://api.openai.com/auth": {"chatgpt_plan_type": "pro"}}),
    "access_token": jwt(exp=EXPIRY),
    "refresh_token": REFRESH,
    "account_id": "account-1",
}
GEMINI_LOGIN = {"access_token": TOKEN, "refresh_token": REFRESH, "expiry_date": EXPIRY * 1000}
OPENCODE_LOGIN = {"type": "oauth", "access": TOKEN, "refresh": REFRESH, "expires": EXPIRY * 1000}
OPENCODE_FILE = ".local/share/opencode/auth.json"
KEYS = {
    "claude": Login(ANTHROPIC, "x-api-key", {"ANTHROPIC_API_KEY": TOKEN}),
    "codex": Login(OPENAI, "authorization", {"OPENAI_API_KEY": TOKEN}),
    "gemini": Login(GOOGLE, "x-goog-api-key", {"GEMINI_API_KEY": TOKEN}),
    "opencode": Login(OPENAI, "authorization", {"OPENAI_API_KEY": TOKEN}),
}
SUBSCRIPTIONS = {
    name: Login(host, "authorization", files={path: content})
    for name, host, path, content in (
        ("claude", ANTHROPIC, ".claude/.credentials.json", {"claudeAiOauth": CLAUDE_LOGIN}),
        ("codex", "chatgpt.com", ".codex/auth.json", {"auth_mode": "chatgpt", "tokens": CODEX_LOGIN}),
        ("gemini", "cloudcode-pa.googleapis.com", ".gemini/oauth_creds.json", GEMINI_LOGIN),
        ("opencode", "chatgpt.com", OPENCODE_FILE, {"openai": OPENCODE_LOGIN}),
    )
}
