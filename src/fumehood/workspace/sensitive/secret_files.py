"""Which of a project's files hold credentials, and what a sandbox reads in their place."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fumehood.workspace.sensitive.credentials import SECRET_WORD, holds_secret, without_credentials

# Packages ship test keys and sample settings, and none of the user's secrets.
DEPENDENCIES = ("/node_modules/", "/site-packages/", "/dist-packages/")
TEMPLATES = ("example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema")
VARIABLE = (
    r"""(?m)^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w{0,99})[ \t]*=[ \t]*"""
    r"""("(?:[^"\\]|\\.|(?!))*+"?|'[^']*+'?|`[^`]*+`?|.*)"""
)
SWITCH = "(?i)true|false|0|1|development|test|production|local|debug|info|warn|warning|error"
# Bundlers put these into what every visitor downloads.
PUBLIC = (
    "VITE_",
    "NEXT_PUBLIC_",
    "NUXT_PUBLIC_",
    "EXPO_PUBLIC_",
    "PUBLIC_",
    "REACT_APP_",
    "VUE_APP_",
    "GATSBY_",
)
BACKUPS = ("~", "#", ".un", ".swp", ".swo", ".bak", ".backup", ".old", ".orig", ".save", " copy")


def _is_plain(name: str, value: str) -> bool:
    if re.search(f"(?i){SECRET_WORD}|key|pass|pin|pwd", name) or looks_secret(value) or "\n" in value:
        return False
    is_port = name.endswith("PORT") and re.fullmatch(r"\d{2,5}", value)
    is_local = re.fullmatch(r"https?://(localhost|127\.0\.0\.1)(:\d+)?(/[a-z0-9]{0,8})?", value)
    return bool(re.fullmatch(SWITCH, value) or is_port or is_local or name.startswith(PUBLIC))


def looks_secret(text: str) -> bool:
    return holds_secret(text) or without_credentials(text) != text


def _variables(text: str, note: str) -> str | None:
    """Switches, ports and what is public stay. The others are named, and unset, so that defaults apply."""
    lines = []
    for name, written in re.findall(VARIABLE, text):
        written = written.strip() if written[:1] in "\"'`" else written.partition(" #")[0].strip()
        if _is_plain(name, value := written.strip("\"'")):
            lines.append(f"{name}={written}\n")
        elif name.isupper() and value.strip("="):  # or it may be a line of Base64
            lines.append(f"# {name} is hidden\n")
    return f"# {note}\n{''.join(lines)}" if text.strip() else None


def _lines(text: str, note: str, is_secret: Callable[[str], object] = holds_secret) -> str | None:
    """For settings that programs need, with a credential among them."""
    lines = text.splitlines()
    kept = [bare for line in lines if not is_secret(bare := without_credentials(line))]
    if kept == lines:
        return None
    dropped = (line for line in lines if is_secret(line))
    if "PRIVATE KEY" in text or any(_goes_on(line) for line in dropped):
        kept = []
    return f"# {note}\n" + "".join(f"{line}\n" for line in kept if line.lstrip()[:1] not in "#;")


def _goes_on(line: str) -> bool:
    """Whether the value continues on the next line."""
    return bool(line.count('"') % 2 or line.count("'") % 2 or re.search(r"(\\|[=:]\s*[|>]-?|<<.*)$", line))


def _script(text: str, note: str) -> str | None:
    """A variable's name need not say that it is a secret, so only plain values and paths stay."""

    def is_secret(line: str) -> bool:
        given = [
            (name, value.strip().strip("\"'")) for name, value in re.findall(VARIABLE, line.lstrip("# "))
        ]
        literal = [
            (name, value) for name, value in given if value and not value.startswith(("$", "./", "/", "~/"))
        ]
        return holds_secret(line) or not all(_is_plain(name, value) for name, value in literal)

    return _lines(text, note, is_secret)


def _bundler(text: str, note: str) -> str | None:
    """A host's name, in capitals with two underscores for each dot, has its login."""
    return _lines(
        text,
        note,
        lambda line: re.match(r"BUNDLE_(?!BUILD__|MIRROR__|GEM__|LOCAL__)\w*__", line) or holds_secret(line),
    )


def _comment(text: str, note: str) -> str | None:
    return f"# {note}\n" if text.strip() else None


def _json(text: str, note: str) -> str | None:
    import json

    return json.dumps({"//": note}) + "\n" if text.strip() else None


def _json_with_secret(text: str, note: str) -> str | None:
    return _json(text, note) if looks_secret(text) else None


def _key(text: str, note: str) -> str | None:
    """A certificate or a public key has the same endings."""
    is_public = "PRIVATE KEY" not in text and ("-----BEGIN " in text or text.startswith("ssh-"))
    return None if is_public else _comment(text, note)


class SecretFormat(NamedTuple):
    why: str
    stand_in: Callable[[str, str], str | None]  # from the text and a note; None if there is no secret


# By patterns, in which a folder may stand before the name. The first match counts.
KINDS = {
    ".env .env.* .env-* .env_* *.env": ("environment variables", _variables),
    ".dev.vars .dev.vars.* .secrets env.local": ("environment variables", _variables),
    ".envrc .envrc.* .flaskenv mise.local.toml .mise.local.toml": ("environment variables", _script),
    ".npmrc .yarnrc .yarnrc.yml bunfig.toml pip.conf pip.ini uv.toml": ("a registry's login", _lines),
    "gradle.properties local.properties .sentryclirc": ("a build tool's login", _lines),
    ".pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials": ("a registry's login", _comment),
    ".bundle/config": ("a registry's login", _bundler),
    ".netrc _netrc .git-credentials .pgpass .my.cnf .htpasswd": ("passwords", _comment),
    ".aws/credentials .s3cfg .boto kubeconfig *.kubeconfig .kube/config": ("cloud keys", _comment),
    ".vault-token .vault_pass .vault_pass.txt .vault-password .terraformrc": ("a vault's key", _comment),
    "secrets.toml .secrets.toml secrets.yaml secrets.yml": ("an application's secrets", _comment),
    # A comment is not a valid state, so Terraform stops, where an empty state would have it make all anew.
    "*.tfvars *.tfstate *.tfstate.backup": ("Terraform's secrets", _comment),
    "id_rsa id_dsa id_ecdsa id_ed25519 *.pem *.key *.p8 *.ppk *.p12 *.pfx *.jks": ("a private key", _key),
    "secrets.json credentials.json .credentials.json *.tfvars.json": ("credentials", _json),
    "serviceaccount*.json service-account*.json service_account*.json": ("cloud keys", _json),
    "client_secret*.json *service-account.json *service_account.json": ("cloud keys", _json),
    ".docker/config.json local.settings.json": ("credentials", _json),
    "auth.json token.json .mcp.json mcp.json .claude/settings.local.json": ("a token", _json_with_secret),
}
NAMES = tuple(pattern.rpartition("/")[2] for patterns in KINDS for pattern in patterns.split())
NAMES += tuple(f"*{ending}" for ending in BACKUPS)


def is_dependency(path: str) -> bool:
    return any(folder in path for folder in DEPENDENCIES)


def kind_of(path: str) -> SecretFormat | None:
    """For a path from the workspace, with a slash before it. An editor's backup is of its file's kind."""
    folder, _, name = path.lower().rpartition("/")
    words = name.replace("_", ".").replace("-", ".").split(".")
    if is_dependency(path) or any(word in TEMPLATES for word in words):
        return None
    if kind := _kind(folder, name):
        return kind
    original = name
    for ending in BACKUPS:
        original = original.removesuffix(ending)
    if original == name:
        return None
    kind = _kind(folder, original.removeprefix("#")) or _kind(folder, original[1:])
    return kind._replace(stand_in=_comment) if kind and kind.stand_in is not _key else kind


def _kind(folder: str, name: str) -> SecretFormat | None:
    for patterns, kind in KINDS.items():
        for pattern in patterns.split():
            start, star, end = pattern.partition("*")
            if f"{folder}/{name}".endswith("/" + pattern) or (
                star and name.startswith(start) and name.endswith(end)
            ):
                return SecretFormat(*kind)
    return None


def note(name: str) -> str:
    name = name if name.isprintable() else "FILE"
    return f"Fumehood hides the secrets in this file. To show them, start the sandbox with --read {name}"
