"""The environment of a command: a few harmless values, before the policy adds its own."""

import os

from fumehood.launch import STATUS_FOLDER, STATUS_NAME
from fumehood.supervisor.plan import HOME
from fumehood.supervisor.planning.host import Host
from fumehood.supervisor.planning.layout import Layout
from fumehood.supervisor.planning.system import USER
from fumehood.supervisor.planning.toolchains import Toolchains

FIXED = {"HOME": HOME, "TMPDIR": "/tmp", "USER": USER, "LOGNAME": USER, "LANG": "C.UTF-8"}
FIXED["FUMEHOOD_STATUS"] = f"{STATUS_FOLDER}/{STATUS_NAME}"
HARMLESS = ("LANG", "LC_ALL", "TERM", "TZ", "COLORTERM")
VERSIONS = {"PYENV_ROOT": "PYENV_VERSION", "RBENV_ROOT": "RBENV_VERSION", "RUSTUP_HOME": "RUSTUP_TOOLCHAIN"}
PLACES = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT")  # passed on if they exist inside
# The only variables of the caller that planning reads, and so part of what a cached plan depends on.
CONSULTED = (
    *(*HARMLESS, *VERSIONS.values(), *PLACES, "PATH", "HOME", "RUSTUP_HOME", "UV_PYTHON_INSTALL_DIR"),
    *("XDG_DATA_HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"),
)


def base_env(host: Host, layout: Layout, tools: Toolchains, caller: dict[str, str]) -> dict[bytes, bytes]:
    path = ":".join([entry for entry, real in tools.path if layout.visible(real)])
    env = FIXED | tools.env | {"PATH": path}
    for name in (*HARMLESS, *(VERSIONS[root] for root in tools.env if root in VERSIONS)):
        if value := caller.get(name):
            env[name] = value
    for name in PLACES:
        if (value := caller.get(name, "")).startswith("/"):
            found = host.trace(value)
            if found.is_dir and layout.visible(found.real):
                layout.spell(host, found)
                env[name] = value
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
