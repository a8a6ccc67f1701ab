"""What the person is told about an agent's run: taken from its plan and policy, not from its profile."""

import os
import shlex
from collections.abc import Iterable

from fumehood.apps.agent.program import imported_neighbours
from fumehood.apps.agent.setup import Setup
from fumehood.ipc.plan import HOME, Plan
from fumehood.policy import Policy
from fumehood.policy.rule_types import covers
from fumehood.policy.services import Secret
from fumehood.protocols.hosts import join_host_port
from fumehood.workspace.files.host import within_any

MAX_NAMED = 6  # in one list
MODES = {
    "workspace-write": "may change {}",
    "read-only": "may only read {}",
    "staged": "works on {}, where changes wait for `fumehood apply`",
    "ephemeral": "works in an empty folder, which is thrown away",
}


def introduction(setup: Setup, plan: Plan) -> list[tuple[str, str]]:
    """A label and a text for each line."""
    policy = setup.policy
    kept = f"{short(setup.state)}/homes/{policy.filesystem.home}"
    lines = [("files", _files(setup, plan)), ("home", f"its own, kept in {kept}")]
    lines += [("login", text) for text in _logins(setup)]
    return [*lines, ("network", _network(policy))]


def naming_the_login(setup: Setup, message: str) -> str:
    """The gateway names a secret by its key in the policy, which the person never wrote."""
    for login in setup.logins:
        for name in login.secrets():
            if (secret := setup.policy.services[name].secret) and name not in setup.user.services:
                key, start = f"services.{name}.secret: ", f"{setup.agent.title}'s login ({login.title}): "
                message = message.replace(f"{key}the file", f"{start}{short(secret.file or '')}")
                message = message.replace(key, start)
    return message


def missing_neighbours(setup: Setup, plan: Plan) -> str:
    """A hint for a script that has failed, or ""."""
    granted = [mount.target for mount in plan.mounts if mount.kind in ("read", "write")]
    paths = [path for path in imported_neighbours(setup.program.path) if not within_any(path, granted)]
    if not paths:
        return ""
    options = " ".join(f"--read {shlex.quote(path)}" for path in paths[:MAX_NAMED])
    return f"hint: {short(setup.program.path)} seems to load files that the sandbox lacks; add {options}"


def short(path: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return "~" + path.removeprefix(home) if home and path.startswith(home + "/") else path


def _few(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    more = len(every) - MAX_NAMED
    return ", ".join(every[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def _files(setup: Setup, plan: Plan) -> str:
    parts = [MODES[plan.mode].format(short(plan.workspace))]
    writable = [m.source for m in plan.mounts if m.kind == "write" and m.target not in (plan.workspace, HOME)]
    if others := [short(path) for path in writable if path and not path.startswith(setup.state + "/")]:
        parts.append(f"may {'also ' * (plan.mode == 'workspace-write')}change {_few(others)}")
    programs = set(map(os.path.realpath, setup.program.needs))
    granted = [m.source for m in plan.mounts if m.why == "filesystem.read" and m.source not in programs]
    parts.append(f"may read {_few([*map(short, granted), 'installed programs'])}")
    inside = plan.workspace + "/"
    if hidden := [m.target.removeprefix(inside) for m in plan.hidden() if m.target.startswith(inside)]:
        parts.append(f"cannot read {_few(hidden)}")
    if plan.mode == "workspace-write" and setup.policy.filesystem.checkpoint is False:
        parts.append("there is no checkpoint to undo with")
    return "; ".join(parts)


def _logins(setup: Setup) -> Iterable[str]:
    services = setup.policy.services
    for login in setup.logins:
        if own := [services[name] for name in login.secrets() if name in services]:
            sources = _few(_source(one.secret) for one in own if one.secret)
            servers = _few(one.location for one in own)
            yield f"{login.title}, from {sources}; it stays outside, and goes only to {servers}"
        elif setup.policy.network.mode == "proxy":
            yield login.title


def _source(secret: Secret) -> str:
    if secret.command:
        return f"the command {os.path.basename(secret.command[0])}"
    return secret.env or short(secret.file or "") or "your policy"


def _network(policy: Policy) -> str:
    network = policy.network
    if network.mode != "proxy":
        return (
            "none, so no model can be reached" if network.mode == "disabled" else "the host's own, unchecked"
        )
    endpoints = (service.endpoint for service in policy.services.values())
    hosts = [join_host_port(one.host, one.port).removesuffix(":443") for one in endpoints]
    hosts += [entry.removesuffix(":443") for entry in network.allow]
    for rule in policy.rules:
        if rule.effect == "allow" and any(covers(pattern, "net:connect") for pattern in rule.action):
            hosts += rule.resource or ["any host"]
    others = (
        "you are asked about any other host" if network.unlisted == "ask" else "any other host is refused"
    )
    ports = f"; publishes port {_few(map(str, network.publish))}" if network.publish else ""
    return "; ".join(filter(None, (_few(hosts), others))) + ports
