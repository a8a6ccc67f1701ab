"""The login that Docker or podman has for a registry. No error and no repr quotes a secret."""

import base64
import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import msgspec

from fumehood.environment.images.documents import shown
from fumehood.environment.images.places import is_beneath
from fumehood.environment.images.references import HUB, Remote
from fumehood.environment.images.transport import config_home
from fumehood.errors import SetupError
from fumehood.evidence.state import cause

HUB_KEY = f"https://index.{HUB}/v1/"  # where `docker login` files it
HUB_HOSTS = (f"index.{HUB}", f"registry-1.{HUB}")
MAX_FILE = 4 << 20  # bytes
HELPER_SECONDS = 120  # it may ask for a passphrase


class Login(msgspec.Struct, frozen=True):
    place: str  # where it was found
    basic: str = ""  # user:password, in base64
    identity_token: str = ""  # an OAuth refresh token
    registry_token: str = ""  # a bearer token that is sent as it is

    def __repr__(self) -> str:
        return f"<the login in {self.place}>"


class Entry(msgspec.Struct):
    auth: str | None = None
    username: str | None = None
    password: str | None = None
    identitytoken: str | None = None
    registrytoken: str | None = None


class File(msgspec.Struct, rename="camel"):
    auths: dict[str, Entry] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


class Answer(msgspec.Struct, rename="pascal"):
    username: str
    secret: str


def files() -> list[str]:
    """In podman's order, which ends with Docker's file. A variable that names a place comes first."""
    docker = os.environ.get("DOCKER_CONFIG")
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    found = (
        os.environ.get("REGISTRY_AUTH_FILE"),
        docker and f"{docker}/config.json",
        runtime and f"{runtime}/containers/auth.json",
        f"{config_home()}/containers/auth.json",
        not docker and os.path.expanduser("~/.docker/config.json"),
    )
    return [file for file in found if file]


def find(source: Remote, writable: Sequence[str]) -> Login | None:
    server = HUB_KEY if source.registry == HUB else source.registry
    parts = f"{source.registry}/{source.repository}".split("/")
    scopes = ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]  # the narrowest first
    for path in files():
        file = _read(path)
        helpers = {_scope(key): name for key, name in (file.cred_helpers or {}).items()}
        helper = helpers.get(source.registry, file.creds_store)
        if helper and (login := _ask(helper, server, path, writable)):
            return login
        entries = {_scope(key): entry for key, entry in (file.auths or {}).items()}
        for scope in scopes:
            if scope in entries and (login := _stored(entries[scope], path)):
                return login
    return None


def _scope(key: str) -> str:
    """A key is a registry and perhaps a namespace, or else a URL of which only the host counts."""
    _, is_url, rest = key.lower().rpartition("://")
    host, _, namespace = rest.strip("/").partition("/")
    host = HUB if host in HUB_HOSTS else host
    return f"{host}/{namespace}" if namespace and not is_url and namespace not in ("v1", "v2") else host


def _read(path: str) -> File:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(MAX_FILE).strip() or b"{}", type=File)
    except (FileNotFoundError, NotADirectoryError):
        return File()
    except OSError as error:
        raise SetupError(f"cannot read the logins in {path}: {cause(error)}", "check its owner") from None
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise SetupError(f"{path} is not a valid file of logins", "repair it, or log in anew") from None


def _stored(entry: Entry, path: str) -> Login | None:
    basic = _basic(entry.username, entry.password) if entry.username and entry.password else ""
    login = Login(path, (entry.auth or basic).strip(), entry.identitytoken or "", entry.registrytoken or "")
    if not re.fullmatch(r"[!-~]*", login.basic + login.registry_token):  # they go into a header
        raise SetupError(f"the login in {path} is damaged", "log in anew")
    return login if login != Login(path) else None


def _basic(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def _ask(helper: str, server: str, path: str, writable: Sequence[str]) -> Login | None:
    name = f"docker-credential-{helper}"
    # It runs unconfined, so neither it nor what it starts may come from a workspace's .venv/bin.
    folders = [one for one in os.get_exec_path() if os.path.isabs(one) and not is_beneath(one, writable)]
    search = os.pathsep.join(folders) or os.defpath
    program = shutil.which(name, path=search) if re.fullmatch(r"[\w.-]+", helper) else None
    if not program or is_beneath(program, writable):
        raise SetupError(
            f"{path} names {shown(name)}, which is not on PATH outside the folders that sandboxes write",
            "install it, or remove it from that file",
        )
    remedy = f"see what `echo {server} | {name} get` says"
    try:
        done = subprocess.run(
            [program, "get"],
            input=server.encode(),
            capture_output=True,
            cwd="/",
            env={**os.environ, "PATH": search},
            timeout=HELPER_SECONDS,
        )
        if done.returncode and b"credentials not found" in (done.stdout + done.stderr).lower():
            return None
        if done.returncode:
            raise SetupError(f"{name} failed with status {done.returncode}", remedy)
        answer = msgspec.json.decode(done.stdout, type=Answer)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError, ValueError, RecursionError):
        raise SetupError(f"{name} gave no usable answer", remedy) from None
    if not answer.secret:
        return None
    if answer.username == "<token>":
        return Login(name, identity_token=answer.secret)
    return Login(name, _basic(answer.username, answer.secret))
