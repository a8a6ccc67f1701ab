"""What a person should think about before granting it. A help to review, and no boundary."""

import os
import re
from fnmatch import fnmatchcase

from fumehood.planner import grants
from fumehood.planner.etc import SECRET, without_comments
from fumehood.planner.refusals import TOO_WIDE
from fumehood.workspace.files.host import Host, within, within_any
from fumehood.workspace.sensitive.client_settings import CLIENT_SETTINGS

MAX_SEARCHED = 20_000  # names beneath one folder; a larger one is not vouched for

# Matched against each part of a path, in lower case.
CREDENTIAL_NAMES = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".oci", "gcloud", ".password-store"),
    *(".netrc", ".pgpass", ".my.cnf", ".npmrc", ".pypirc", ".boto", ".s3cfg", ".git-credentials"),
    *(".vault-token", ".terraformrc", ".claude", ".claude.json", ".codex", ".mozilla", "keyrings"),
    *(".env", ".env.*", "*.env", ".envrc", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".*_history"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.kdbx", "*.keytab", "*.tfstate", "*.tfvars"),
    *("credentials", "credentials.*", ".credentials*", "secret", "secrets", ".secrets", "secrets.*"),
    *("token", "*.token", "auth.json", "kubeconfig", "cookies.sqlite", "login data", "rclone.conf"),
)
CREDENTIAL_PLACES = (
    *("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private"),
    *("/etc/sudoers", "/etc/sudoers.d", "/etc/kubernetes", "/etc/pip.conf", "/etc/npmrc", "/run/user"),
    *("~/.config/gh", "~/.config/git", "~/.config/pip", "~/.m2/settings.xml", "~/.gradle/gradle.properties"),
)
CREDENTIAL_TEXT = re.compile(
    rb"PRIVATE KEY-----|\b(AKIA[A-Z0-9]{16}|gh[pousr]_\w{30}|github_pat_\w{20}|sk-[\w-]{20}|xox[abp]-\d)"
    rb"|://[^\s/:@]{1,64}:[^\s/@]{1,128}@"
)
CREDENTIAL_VARIABLES = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|CRED|AUTH|COOKIE|SESSION|DSN|WEBHOOK|(^|_)PAT($|_)"
)
# Only in these is `token = WORD` taken for a credential, as source code is full of such lines.
SETTINGS = re.compile(r"^/etc/|/\.config/|/\.[^/]+$|\.(ini|conf|cfg|cnf|toml|ya?ml|json|properties)$")
STEERING_NAMES = {".git", *CLIENT_SETTINGS}
STEERS_HOST = "RUNS ON THE HOST: programs outside the sandbox load what is written here"
TOO_BROAD = "TOO BROAD: name what is needed inside it"
PUBLISHED = ("site-packages", "node_modules")  # their packages are full of sample keys and CA bundles
HOME_FOLDERS = (".config", ".local", ".local/share", ".local/state", ".cache")


def concern(path: str, *, writing: bool, workspace: str) -> str:
    """Why granting this absolute path calls for a person's decision; empty if nothing stands out."""
    real = os.path.realpath(path)
    homes = {os.path.realpath(grants.caller_home(os.environ)), grants.account_home(os.geteuid())} - {"/"}
    shared = [*TOO_WIDE, "/var/tmp", *(f"{home}/{name}" for home in homes for name in HOME_FOLDERS)]
    above = [*homes, os.path.dirname(workspace)]
    top_level = real.count("/") == 1 and os.path.isdir(real)
    if top_level or real in shared or any(within(one, real) for one in above):
        return TOO_BROAD
    places = [place.replace("~", home, 1) for place in CREDENTIAL_PLACES for home in homes or {"/root"}]
    # The folders that the workspace itself lies in say nothing about this path.
    own = [os.path.relpath(one, os.path.commonpath([one, workspace])) for one in (path, real)]
    parts = {part for one in own for part in one.split("/")}
    if within_any(real, places) or any(map(_is_credential, parts)):
        return "CREDENTIALS: a usual place for them"
    if writing and (parts & STEERING_NAMES or (not within(real, workspace) and _steers_host(real, homes))):
        return STEERS_HOST
    if os.path.isdir(real):
        return _in_folder(real, places)
    if not os.path.lexists(real):
        return ""
    if not os.path.isfile(real):
        return "NOT A FILE: a socket or pipe leads to a program outside the sandbox"
    return "CREDENTIALS: it seems to hold one" if _holds_key(real) else ""


def variable_concern(name: str, value: bytes) -> str:
    """The same for passing a variable."""
    runs = re.findall(rb"[\w+=-]{16,}", value)
    is_random = any(re.search(rb"\d", run) and re.search(rb"[A-Za-z]", run) for run in runs)
    if CREDENTIAL_VARIABLES.search(name.upper()) or CREDENTIAL_TEXT.search(value) or is_random:
        return "CREDENTIALS: it seems to hold one, which a service would keep outside"
    return ""


def _holds_key(path: str) -> bool:
    text = Host().read(path)
    return bool(
        CREDENTIAL_TEXT.search(text) or (SETTINGS.search(path) and SECRET.search(without_comments(text)))
    )


def _is_credential(name: str) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in CREDENTIAL_NAMES)


def _steers_host(real: str, homes: set[str]) -> bool:
    programs = [os.path.realpath(one) for one in os.environ.get("PATH", "").split(":") if one.startswith("/")]
    return (
        within_any(real, (*grants.SYSTEM_TREES, "/usr", "/var/spool", *programs))
        or any(within(folder, real) for folder in programs)
        or any(real.startswith(home + "/.") and not within(real, home + "/.cache") for home in homes)
        or ".git" in real.split("/")
    )


def _in_folder(top: str, places: list[str]) -> str:
    host, folders, left = Host(), [top], MAX_SEARCHED
    while folders:
        for entry in host.entries(folder := folders.pop(), left + 1):
            # Deeper files go by name alone: most source trees quote a key's format somewhere.
            read = folder == top and entry.is_file(follow_symlinks=False)
            if entry.path in places or _is_credential(entry.name) or (read and _holds_key(entry.path)):
                return f"CREDENTIALS: it holds {os.path.relpath(entry.path, top)}"
            if (left := left - 1) < 0:
                return f"TOO BROAD: over {MAX_SEARCHED:,} files, which were not searched for credentials"
            if entry.is_dir(follow_symlinks=False) and os.path.basename(folder) not in PUBLISHED:
                folders.append(entry.path)
    return ""
