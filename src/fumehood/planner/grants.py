"""The workspace and the policy's `read` and `write` entries: where they lead, and which are refused."""

import os
import pwd
import stat
from collections.abc import Mapping
from functools import cache

from fumehood.errors import PolicyError
from fumehood.ipc.plan import HOME
from fumehood.planner.layout import check_text, planted_link
from fumehood.workspace.files.host import Host, Trace, within, within_any

MAX_PATH = 4096
SYSTEM_TREES = (
    *("/etc", "/boot", "/sys", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store"),
    *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/include"),
)
SYSTEM_FOLDERS = ("/usr", "/usr/local", "/usr/share", "/var", "/var/lib", "/run", "/opt", "/nix", "/root")


@cache
def account_home(uid: int) -> str:
    try:
        return os.path.realpath(pwd.getpwuid(uid).pw_dir)
    except KeyError:
        return "/"


def caller_home(caller: Mapping[str, str]) -> str:
    home = caller.get("HOME", "")
    return os.path.normpath(home) if home.startswith("/") else account_home(os.geteuid())


def config_folder(caller: Mapping[str, str]) -> str:
    """Where the user keeps files for Fumehood, such as agents' profiles."""
    base = caller.get("XDG_CONFIG_HOME", "")
    return f"{base if base.startswith('/') else caller_home(caller) + '/.config'}/fumehood"


def split_entry(entry: str, start: str, home: str) -> tuple[str, str]:
    """The folder that an entry starts at, and the rest of it."""
    if not entry or "\0" in entry or len(entry) > MAX_PATH:
        raise PolicyError(f"{entry[:80]!r} is not a path", remedy="name a file or folder")
    check_text(entry)
    first, _, rest = entry.partition("/")
    if first == "~":
        return home, rest
    if first.startswith("~") and (other := os.path.expanduser(first)) != first:
        return other, rest
    return (start, entry) if first else ("", rest)


def missing(host: Host, what: str, path: str) -> PolicyError:
    import difflib

    found, remedy = host.trace(path), "create it, or correct the path"
    names = [entry.name for entry in Host().entries(found.real, 10_000)]
    parts = path.split("/")
    for index, part in enumerate(parts):
        if part and not host.exists("/".join(parts[: index + 1])):
            if part in names:
                remedy = "it leads to a broken symlink: repair that, or correct the path"
            elif close := difflib.get_close_matches(part, names, n=1):
                remedy = f"did you mean {'/'.join([*parts[:index], close[0], *parts[index + 1 :]])!r}?"
            break
    return PolicyError(f"{what} {path!r} does not exist, or is out of your reach", remedy=remedy)


def resolve(host: Host, what: str, path: str, state: str) -> Trace:
    """Where a grant leads. `what` names it in a refusal."""
    found = host.trace(path)
    real = found.real
    if not found.mode:
        raise missing(host, what, path)
    if stat.S_ISCHR(found.mode) or stat.S_ISBLK(found.mode):
        reason = "it is a device"
    elif real in ("/", "/etc", "/sys"):
        reason = f"all of {real} would be exposed"
    elif within_any(real, ("/proc", "/dev")) and not real.startswith("/dev/shm/"):
        reason = "the sandbox has its own /proc and /dev"
    elif within(real, "/sys") and what != "filesystem.read":
        reason = "the kernel's settings are never writable"
    elif within(HOME, real):
        reason = f"it would cover the sandbox's own home, {HOME}"
    elif within(real, state):
        reason = "it is in Fumehood's state folder, which no sandbox may see"
    else:
        return found
    raise PolicyError(f"{what} {path!r} is refused: {reason}", remedy="name a narrower or different path")


def resolve_workspace(host: Host, path: str, state: str, homes: tuple[str, ...]) -> Trace:
    found = host.trace(path)
    if found.mode and not found.is_dir:
        reason = "it is not a folder"
    elif found.mode and any(within(home, found.real) for home in homes):
        reason = "it holds your whole home folder, with its keys and settings"
    elif found.mode and (found.real in SYSTEM_FOLDERS or within_any(found.real, SYSTEM_TREES)):
        reason = "it is a system folder"
    else:
        return resolve(host, "the workspace", path, state)
    raise PolicyError(
        f"the workspace {path!r} is refused: {reason}",
        remedy="run from a project's folder, name one with --workspace, or use --mode ephemeral",
    )


def check_not_redirected(what: str, path: str, found: Trace, untrusted: tuple[str, ...]) -> None:
    if link := planted_link(found, untrusted):
        raise PolicyError(
            f"{what} {path!r} leads to {found.real!r} through the symlink {link!r}, "
            "which an earlier run could have written",
            remedy=f"if you mean to grant {found.real!r}, name it directly",
        )
