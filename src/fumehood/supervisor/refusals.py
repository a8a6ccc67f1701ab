"""Whether the plan refuses an attempt, and what would let it through."""

import os
import shlex

from fumehood.model import Denial
from fumehood.supervisor.attempts import Attempt, Intent
from fumehood.supervisor.plan import Mount, Plan
from fumehood.supervisor.view import Place, View, ancestry, is_within

READING = ("look", "read")
MAKING = ("write", "create", "replace")
UNLINKING = ("move", "delete", "replace")

# Libraries and runtimes look for these on their own, and do without them. Each is the start of a path.
PROBED = (
    *("/sys/", "/proc/", "/run/systemd/", "/var/lib/sss/", "/var/cache/fontconfig/", "/.dockerenv"),
    *(
        "/etc/ld.so.",
        "/etc/selinux/",
        "/etc/locale",
        "/etc/default/locale",
        "/etc/localtime",
        "/etc/timezone",
    ),
    *("/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/resolv.conf", "/etc/machine-id"),
    *("/etc/profile", "/etc/bash", "/etc/zsh/", "/etc/inputrc", "/etc/terminfo/", "/etc/python"),
    *("/etc/gitconfig", "/etc/gitattributes", "/etc/ssl/openssl.cnf"),
)
# Tools look for these in every folder above the one that they start in.
PROJECT_MARKERS = {
    *(".git", "HEAD", ".hg", ".gitignore", ".ignore", ".editorconfig", "node_modules", "package.json"),
    *("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini", "conftest.py", ".python-version"),
    *("pyvenv.cfg", "Cargo.toml", ".cargo", "rust-toolchain", "rust-toolchain.toml", "go.mod", "go.work"),
}
NEVER_GRANTED = ("/proc", "/sys", "/dev")


class Refusals:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.view = View(plan)
        self.pins = {mount.target for mount in plan.mounts if mount.kind == "pin"}

    def infer(self, attempt: Attempt, root: str) -> Denial | None:
        """None if the attempt is allowed, would fail on the host too, or is only a routine probe."""
        place = self.view.resolve(attempt.path, attempt.follow, root)
        if place is None or place.mount.kind in ("device", "devpts"):
            return None
        if attempt.intent in READING:
            return self._reading(attempt.intent, place, root)
        return self._writing(attempt.intent, place, root)

    def _reading(self, intent: Intent, place: Place, root: str) -> Denial | None:
        if place.mount.kind == "hide":
            # The mask itself can be looked at, as every listing of its folder does.
            harmless = intent == "look" and place.path == place.mount.target
            return None if harmless or not _on_host(place) else self._masked("file:read", place, place.mount)
        if self.view.is_inside(place, root) or not _on_host(place) or self._is_probe(place.path):
            return None
        return self._ungranted("file:read", place, place.path)

    def _writing(self, intent: Intent, place: Place, root: str) -> Denial | None:
        action = "file:delete" if intent == "delete" else "file:write"
        kind = place.mount.kind
        if intent in UNLINKING and place.path in self.pins:
            masks = (mount for mount in self.plan.mounts if mount.kind in ("hide", "protect"))
            if beneath := next((mount for mount in masks if is_within(mount.target, place.path)), None):
                return self._masked(action, place, beneath)
        if kind == "write":
            return None
        folder = self.view.place(os.path.dirname(place.path))
        inside = self.view.is_inside(place, root)
        can_be_made = intent in MAKING and self.view.is_inside(folder, root)
        if (inside and intent == "create") or (kind == "scratch" and (inside or can_be_made)):
            return None
        exists = _on_host(place)
        if not (inside or exists or can_be_made or (intent in MAKING and _on_host(folder))):
            return None
        if kind in ("hide", "protect"):
            return self._masked(action, place, place.mount)
        if "__pycache__" in place.path.split("/"):  # Python tries at each import, and does without
            return None
        return self._ungranted(
            action, place, place.path if exists and intent not in UNLINKING else folder.path
        )

    def _is_probe(self, path: str) -> bool:
        if (path + "/").startswith(PROBED):
            return True
        return any(
            name in PROJECT_MARKERS and is_within(self.plan.workspace, folder)
            for folder, name in map(os.path.split, ancestry(path))
        )

    def _masked(self, action: str, place: Place, mask: Mount) -> Denial:
        code = "hidden" if mask.kind == "hide" else "protected"
        entry = shlex.quote(mask.target.removeprefix(self.plan.workspace + "/"))
        rule = f"filesystem.{mask.kind}"
        reason = f"the path is {code}" if is_within(place.path, mask.target) else f"it leads to a {code} path"
        remedy = f"remove the entry that covers {entry} from --{mask.kind} or {rule}"
        return Denial(action, _text(place.path), code, rule, reason, _text(remedy))

    def _ungranted(self, action: str, place: Place, grant: str) -> Denial:
        if place.mount.kind in ("read", "system"):
            code, reason = "read_only", "the path is read-only in the sandbox"
        else:
            code, reason = "not_granted", "the path is not granted to the sandbox"
        remedy = self._remedy(action != "file:read", place, grant)
        return Denial(action, _text(place.path), code, None, reason, _text(remedy))

    def _remedy(self, writing: bool, place: Place, grant: str) -> str:
        flag = "--write" if writing else "--read"
        real = os.path.realpath(grant)
        if writing and self.plan.mode == "read-only" and is_within(place.path, self.plan.workspace):
            return "use --mode workspace-write"
        if place.mount.kind == "system" or is_within(real, *NEVER_GRANTED):
            return "system paths cannot be granted: use a path in the workspace or /tmp"
        if not os.access(grant, os.W_OK if writing else os.R_OK):
            return "no grant would help: your user cannot do this outside the sandbox either"
        if _is_too_wide(real):
            return f"{shlex.quote(grant)} is too wide to grant: name a path inside it with {flag}"
        return f"add {flag} {shlex.quote(grant)}"


def _on_host(place: Place) -> bool:
    return place.host is not None and os.path.lexists(place.host)


def _is_too_wide(path: str) -> bool:
    return path in ("/etc", "/run", "/tmp", "/usr", "/var") or is_within(os.path.expanduser("~"), path)


def _text(path: str) -> str:
    """A file name need not be UTF-8, but a record must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
