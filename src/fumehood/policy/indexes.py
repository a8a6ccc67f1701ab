"""The presets pip, npm and cargo: each allows the indexes that the tool would use on this machine.

No tool is run, because PATH may lead into a workspace. Every file that is read is recorded, so that the
planner can refuse one that the workload could write.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from fumehood.errors import PolicyError
from fumehood.policy import installed
from fumehood.policy.document import MAX_BYTES, Part
from fumehood.protocols.hosts import canonical_host, grant_host, is_ip, join_host_port, split_host_port

ETC = "/etc"
NPMRC = "/etc/fumehood/npmrc"
CARGO_CONFIG = "/.cargo/config.toml"  # cargo looks in every folder above the current one

REMEDY = "configure {}'s index, or leave the preset out and name its hosts with --allow"


class NotInstalledError(PolicyError):
    """The tool is neither configured nor installed."""


def not_installed(tool: str, where: str, has_root: bool = False) -> NotInstalledError:
    remedy = REMEDY.format(tool)
    if has_root:
        remedy += ". An image counts if it is environment.image, pinned if local, with no allow_images"
    problem = f"no index is configured, and no {tool} was found {where} that names its default"
    return NotInstalledError(f"preset:{tool}: {problem}", remedy)


class IndexSettings:
    """What one tool's settings add to a policy."""

    def __init__(self, tool: str, may_use_image: bool = False) -> None:
        self.tool, self.may_use_image = tool, may_use_image
        self.needs_image = False  # for the default index, as this machine lacks the tool
        self.allow: list[str] = []
        self.private: list[str] = []
        self.env: dict[str, str] = {}
        self.generated: dict[str, str] = {}
        self.consulted: list[str] = []
        self.notes: list[str] = []

    def error(self, message: str) -> PolicyError:
        return PolicyError(f"preset:{self.tool}: {message}", REMEDY.format(self.tool))

    def read(self, path: str) -> str:
        if not os.path.isfile(path):
            return ""
        self.consulted.append(os.path.abspath(path))
        try:
            with open(path, "rb") as file:
                raw = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise self.error(f"cannot read {path!r}: {error.strerror}") from None
        if len(raw) > MAX_BYTES:
            raise self.error(f"{path!r} is larger than 1MiB")
        return raw.decode("utf-8-sig", "replace")

    def default(self, found: installed.Default | None) -> None:
        if found:
            self.consulted.append(found.file)
            self.allow += [f"{host}:443" for host in found.hosts]
        elif self.may_use_image:
            self.needs_image = True
        else:
            raise not_installed(self.tool, "on this machine")

    def index(self, url: str) -> str:
        """Allows a configured index. Returns its URL without credentials; no error shows it."""
        if url.startswith(("/", "file:")):
            return url  # no network is needed, only a [filesystem] grant
        found = re.fullmatch(r"((?:sparse\+)?https?://)([^/?#]*@)?([^/?#@]+)(/[^?#]*)?([?#].*)?", url, re.I)
        try:
            # An @ further on is the end of a password that holds a slash.
            if not found or not re.fullmatch(
                r"(?:[\w.~%+=:,/-]|(?<=/)@(?=[\w-]+/?$))*", found[4] or "", re.A
            ):
                raise ValueError
            written, port = split_host_port(found[3])
            host = grant_host(canonical_host(written))
        except ValueError:
            raise self.error("a configured index is not a plain http:// or https:// URL") from None
        self.allow.append(join_host_port(host, port or (443 if "https" in found[1].lower() else 80)))
        if host != "localhost" and not is_ip(host):
            self.private.append(host)
        if found[2] or found[5]:
            self.left_out()
        return found[1] + found[3] + (found[4] or "")

    def left_out(self) -> None:
        note = (
            f"preset:{self.tool} left the credentials in {self.tool}'s configuration outside the sandbox; "
            "if the index needs them, define it as a service with a secret"
        )
        self.notes += [note] * (note not in self.notes)


def index_preset(tool: str, may_use_image: bool = False) -> Part:
    found = IndexSettings(tool, may_use_image and tool != "pip")  # Python brings a pip
    {"pip": _pip, "npm": _npm, "cargo": _cargo}[tool](found)
    data = {"network": {"allow": found.allow, "private": found.private}, "env": {"set": found.env}}
    return Part(
        data,
        lambda key: f"preset:{tool}: ",
        "/",
        consulted=tuple(found.consulted),
        generated=tuple(found.generated.items()),
        notes=tuple(found.notes),
        from_image=(tool,) * found.needs_image,
    )


def _pip_files() -> list[str]:
    """Weakest first. A virtual environment's own file is left out: it is often in the workspace."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    folders = [f"{top}/pip" for top in (os.environ.get("XDG_CONFIG_DIRS") or f"{ETC}/xdg").split(":")] + [ETC]
    if not os.path.exists(named):
        folders += ["~/.pip", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip"]
    return [*(os.path.expanduser(f"{folder}/pip.conf") for folder in folders), named]


def _pip(found: IndexSettings) -> None:
    import configparser

    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(found.read(path))
        except configparser.Error:
            raise found.error(f"{path!r} is not a valid pip configuration") from None
        for name in sections.keys() & parser.sections():
            sections[name] |= {k.replace("_", "-").removeprefix("--"): v for k, v in parser.items(name) if v}
    settings = sections["global"] | sections["install"]
    main, extra, trusted = (
        (os.environ.get("PIP_" + key.upper().replace("-", "_")) or settings.get(key, "")).split()
        for key in ("index-url", "extra-index-url", "trusted-host")
    )
    for name, urls in (("PIP_INDEX_URL", main[:1]), ("PIP_EXTRA_INDEX_URL", extra)):
        if urls:
            found.env[name] = " ".join(map(found.index, urls))
    if trusted := [host for host in trusted if re.fullmatch(r"[\w.:\[\]-]+", host)]:
        found.env["PIP_TRUSTED_HOST"] = " ".join(trusted)
    default = installed.pip()
    # The default index keeps its files on a second host, also when it is named outright.
    if not main or (default and f"{default.hosts[0]}:443" in found.allow):
        found.default(default)


def _npm(found: IndexSettings) -> None:
    given = {k[11:].lower(): v for k, v in os.environ.items() if k.lower().startswith("npm_config_") and v}
    user = _npmrc(found, [given.get("userconfig") or "~/.npmrc"]) | given
    prefix = user.get("prefix") or installed.npm_prefix()
    system = [f"{ETC}/npmrc", *([f"{prefix}/etc/npmrc"] if prefix else [])]
    settings = _npmrc(found, [user["globalconfig"]] if "globalconfig" in user else system) | user
    if any(key.endswith(("_auth", "_authtoken", "_password")) for key in settings):
        found.left_out()
    if "registry" in settings:
        found.env["npm_config_registry"] = found.index(_expanded(settings["registry"]))
    else:
        found.default(installed.npm())
    scopes = [key for key in settings if re.fullmatch(r"@[\w.-]+:registry", key)]
    if lines := [f"{key}={found.index(_expanded(settings[key]))}\n" for key in scopes]:
        # In a file, because shells drop a variable with such a name.
        found.generated[NPMRC], found.env["npm_config_globalconfig"] = "".join(lines), NPMRC


def _npmrc(found: IndexSettings, paths: Iterable[str]) -> dict[str, str]:
    settings = {}
    for path in paths:
        for line in found.read(os.path.expanduser(path)).splitlines():
            key, _, value = map(str.strip, line.partition("="))
            if key.startswith("["):
                break
            if value := re.split(r"\s[;#]", value)[0].strip().strip("\"'"):
                settings[key.lower()] = value
    return {key: value for key, value in settings.items() if not key.startswith(("#", ";"))}


def _expanded(url: str) -> str:
    """Only a leading ${NAME}. Further on it may be a token: `index` drops or refuses that unread."""
    if start := re.match(r"\$\{(\w+)\}", url):
        return os.environ.get(start[1], "") + url[start.end() :]
    return url


def _cargo(found: IndexSettings) -> None:
    import tomllib

    home = os.environ.get("CARGO_HOME") or os.path.expanduser("~/.cargo")
    path = f"{home}/config" if os.path.isfile(f"{home}/config") else f"{home}/config.toml"
    try:
        config = tomllib.loads(found.read(path))
        _cargo_sources(found, config.get("source", {}), config.get("registries", {}))
        if any("token" in t for t in (config.get("registry", {}), *config.get("registries", {}).values())):
            found.left_out()
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise found.error(f"{path!r} is not a valid cargo configuration") from None


def _cargo_sources(found: IndexSettings, sources: dict[str, Any], registries: dict[str, Any]) -> None:
    urls = {name: table["index"] for name, table in registries.items() if "index" in table}
    for key, value in os.environ.items():
        if named := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", key):
            urls[next((n for n in urls if n.upper().replace("-", "_") == named[1]), named[1].lower())] = value
    lines = [
        f'registries.{name}.index = "{found.index(url)}"'
        for name, url in urls.items()
        if re.fullmatch(r"[\w-]+", name, re.ASCII)
    ]
    name = "crates-io"
    for _ in sources:  # which also bounds a circle
        name = sources.get(name, {}).get("replace-with", name)
    if name == "crates-io":
        found.default(installed.cargo())
    elif "registry" in sources.get(name, {}):
        lines.append('source.crates-io.replace-with = "configured"')
        lines.append(f'source.configured.registry = "{found.index(sources[name]["registry"])}"')
    elif name in urls and re.fullmatch(r"[\w-]+", name, re.ASCII):
        lines.append(f'source.crates-io.replace-with = "{name}"')
    else:
        raise found.error("the default source is replaced with something that is not a registry")
    if lines:  # in a file, because no variable can replace a source
        found.generated[CARGO_CONFIG] = "\n".join(lines) + "\n"
