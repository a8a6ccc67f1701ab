"""Which of a project's files hold credentials, and what a sandbox reads in their place."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fumehood.workspace.redaction import SECRET_WORD, holds_secret, without_credentials

# Packages ship test keys and sample settings, and none of the user's secrets.
DEPENDENCIES = ("/node_modules/", "/site-packages/", "/dist-packages/")
TEMPLATES = ("example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema")
VARIABLE = (
    r"""(?m)^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w{0,99})[ \t]*=[ \t]*"""
    r"""("(?:[^"\\]|\\.|(?!))*+"?|'[^']*+'?|`[^`]*+`?|.*)"""
)
SWITCH = "(?i)true|false|0|1|development|test|production|local|debug|info|warn|warning|error"


def _variables(text: str, note: str) -> str | None:
    """Switches and ports stay. The other variables are named, and unset, so that defaults apply."""
    lines = []
    for name, value in re.findall(VARIABLE, text):
        value = value.strip().strip("\"'")
        is_plain = re.fullmatch(SWITCH, value) or (name.endswith("PORT") and re.fullmatch(r"\d{2,5}", value))
        if is_plain and not re.search(f"(?i){SECRET_WORD}|key|pass|pin", name):
            lines.append(f"{name}={value}\n")
        elif name.isupper() and value.strip("="):  # or it may be a line of Base64
            lines.append(f"# {name} is hidden\n")
    return f"# {note}\n{''.join(lines)}" if text.strip() else None


def _lines(text: str, note: str) -> str | None:
    """For settings that programs need, with a credential among them."""
    lines = text.splitlines()
    kept = [bare for line in lines if not holds_secret(bare := without_credentials(line))]
    if kept == lines:
        return None
    if "PRIVATE KEY" in text or re.search(r"(?m)(\\|[=:]\s*[|>]-?|<<.*)$", text):  # a value of many lines
        kept = []
    return "".join(f"{line}\n" for line in [f"# {note}", *kept] if line[:1] not in "#;" or note in line)


def _comment(text: str, note: str) -> str | None:
    return f"# {note}\n" if text.strip() else None


def _json(text: str, note: str) -> str | None:
    import json

    return json.dumps({"//": note}) + "\n" if text.strip() else None


def _json_with_secret(text: str, note: str) -> str | None:
    return _json(text, note) if without_credentials(text) != text or holds_secret(text) else None


def _key(text: str, note: str) -> str | None:
    """A certificate or a public key has the same endings."""
    is_public = "PRIVATE KEY" not in text and ("-----BEGIN " in text or text.startswith("ssh-"))
    return None if is_public else _comment(text, note)


class Kind(NamedTuple):
    names: str  # patterns; a folder may stand before the name
    why: str
    stand_in: Callable[[str, str], str | None]  # from the text and a note; None if there is no secret


KINDS = (
    Kind(
        ".env .env.* .env-* .env_* *.env .dev.vars .dev.vars.* .secrets", "environment variables", _variables
    ),
    Kind(".envrc .envrc.* .flaskenv mise.local.toml .mise.local.toml", "environment variables", _lines),
    Kind(".npmrc .yarnrc .yarnrc.yml bunfig.toml pip.conf pip.ini uv.toml", "a registry's login", _lines),
    Kind("gradle.properties local.properties .bundle/config .sentryclirc", "a build tool's login", _lines),
    Kind(
        ".pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials", "a registry's login", _comment
    ),
    Kind(".netrc _netrc .git-credentials .pgpass .my.cnf .htpasswd", "passwords", _comment),
    Kind(".aws/credentials .s3cfg .boto kubeconfig *.kubeconfig .kube/config", "cloud keys", _comment),
    Kind(".vault-token .vault_pass .vault_pass.txt .vault-password .terraformrc", "a vault's key", _comment),
    Kind("secrets.toml .secrets.toml secrets.yaml secrets.yml", "an application's secrets", _comment),
    # A comment is not a valid state, so Terraform stops, where an empty state would have it make all anew.
    Kind("*.tfvars *.tfstate *.tfstate.backup", "Terraform's secrets", _comment),
    Kind("id_rsa id_dsa id_ecdsa id_ed25519 *.pem *.key *.p8 *.ppk *.p12 *.pfx *.jks", "a private key", _key),
    Kind("secrets.json credentials.json .credentials.json *.tfvars.json", "credentials", _json),
    Kind(
        "serviceaccount*.json service-account*.json service_account*.json client_secret*.json",
        "cloud keys",
        _json,
    ),
    Kind("*service-account.json *service_account.json", "cloud keys", _json),
    Kind(".docker/config.json local.settings.json", "credentials", _json),
    Kind("auth.json token.json .mcp.json mcp.json .claude/settings.local.json", "a token", _json_with_secret),
)


NAMES = tuple(name.rpartition("/")[2] for kind in KINDS for name in kind.names.split())


def is_dependency(path: str) -> bool:
    return any(folder in path for folder in DEPENDENCIES)


def kind_of(path: str) -> Kind | None:
    """For a path from the workspace, with a slash before it."""
    path = path.lower()
    name = path.rpartition("/")[2]
    for kind in KINDS if not is_dependency(path) else ():
        for pattern in kind.names.split():
            start, star, end = pattern.partition("*")
            if path.endswith("/" + pattern) or (star and name.startswith(start) and name.endswith(end)):
                words = name.replace("_", ".").replace("-", ".").split(".")
                is_template = any(word in TEMPLATES for word in words)
                return None if is_template else kind
    return None


def note(name: str) -> str:
    name = name if name.isprintable() else "FILE"
    return f"Fumehood hides the secrets in this file. To show them, start the sandbox with --read {name}"
