"""Whether the plan refuses an attempt, and what would let it through."""

import os
import shlex

from fumehood.errors import PolicyError
from fumehood.ipc.plan import MASKS, Mount, Plan
from fumehood.model import Denial
from fumehood.planner import grants
from fumehood.planner.attempts import Attempt, Intent
from fumehood.planner.view import Place, View, ancestry
from fumehood.workspace.files.host import Host, within
from fumehood.workspace.sensitive import host_run

READING = ("look", "read", "list")
MAKING = ("write", "create", "replace")
UNLINKING = ("move", "delete", "replace")
GRANTS = ("filesystem.read", "filesystem.write")

# Libraries and runtimes look for these on their own, and do without them. Each is the start of a path.
PROBED = (
    *("/sys/", "/proc/", "/run/systemd/", "/var/lib/sss/", "/var/cache/fontconfig/", "/.dockerenv"),
    *("/etc/ld.so.", "/etc/selinux/", "/etc/locale"),
    *("/etc/default/locale", "/etc/localtime", "/etc/timezone"),
    *("/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/resolv.conf", "/etc/machine-id"),
    *("/etc/profile", "/etc/bash", "/etc/zsh/", "/etc/inputrc", "/etc/terminfo/", "/etc/python"),
    *("/etc/gitconfig", "/etc/gitattributes", "/etc/ssl/openssl.cnf", "/etc/gnutls/", "/etc/gdb/"),
    *("/etc/gss/", "/etc/fumehood/"),
)
# Tools look for these in every folder above the one that they start in.
PROJECT_MARKERS = {
    *(".git", "HEAD", ".hg", ".gitignore", ".ignore", ".editorconfig", "node_modules", "package.json"),
    *("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini", "conftest.py", ".python-version"),
    *("pyvenv.cfg", "Cargo.toml", ".cargo", "rust-toolchain", "rust-toolchain.toml", "go.mod", "go.work"),
}
TOO_WIDE = ("/tmp", *grants.SYSTEM_FOLDERS)  # the planner would grant these, but no remedy should ask for it
WRITABLE_MODE = "use --mode workspace-write"
NO_GRANT = "use a path in the workspace instead"


class Refusals:
    """If `blind`, no answer depends on what the host has beyond the grants, so the workload may be told.

    `with_probes` counts the paths that libraries look for on their own too.
    """

    def __init__(
        self, plan: Plan, state: str | None = None, *, blind: bool = False, with_probes: bool = False
    ) -> None:
        self.with_probes = with_probes
        self.plan = plan
        self.state = os.path.realpath(state or os.devnull)
        self.view = View(plan, blind=blind, state=state or "")
        self.hidden = {mount.target for mount in plan.hidden()}
        self.pins = {mount.target for mount in plan.mounts if mount.kind == "pin"}
        # Folders that exist only as the way to a grant, and so lack the rest of what the host has in them.
        granted = (mount.target for mount in plan.mounts if mount.why in GRANTS)
        self.ways = {way for path in granted for way in ancestry(path)} - set(self.view.mounts)
        self.ways -= {*ancestry(plan.workspace), "/etc"}

    def infer(self, attempt: Attempt, root: str) -> Denial | None:
        """None if the attempt is allowed, would fail on the host too, or is only a routine probe."""
        place = self.view.resolve(attempt.path, attempt.follow, root)
        if place is None or place.mount.kind in ("device", "devpts"):
            return None
        if attempt.intent in READING:
            return self._reading(attempt.intent, place, root)
        return self._writing(attempt.intent, place, root)

    def _reading(self, intent: Intent, place: Place, root: str) -> Denial | None:
        if place.mount.target in self.hidden:
            # The mask itself can be looked at, as every listing of its folder does.
            harmless = intent == "look" and place.path == place.mount.target
            exists = place.path == place.mount.target or self.view.is_on_host(place)
            return None if harmless or not exists else self._masked("file:read", place, place.mount)
        if place.mount.kind in ("stage", "shadow"):  # the workload may have removed what the host still has
            return None
        if intent == "list" and place.path in self.ways and place.mount.kind in ("frame", "scratch", "image"):
            return self._ungranted("file:read", place, place.path) if self.view.is_on_host(place) else None
        if self.view.is_inside(place, root) or not self.view.is_on_host(place) or self._is_probe(place.path):
            return None
        return self._ungranted("file:read", place, place.path)

    def _writing(self, intent: Intent, place: Place, root: str) -> Denial | None:
        action = "file:delete" if intent == "delete" else "file:write"
        kind = place.mount.kind
        if intent in UNLINKING and place.path in self.pins:
            masks = (
                mount for mount in self.plan.mounts if mount.kind in (*MASKS, "read") and mount.kind != "pin"
            )
            if beneath := next((mount for mount in masks if within(mount.target, place.path)), None):
                return self._masked(action, place, beneath)
        if kind in ("write", "stage", "shadow", "private"):
            return None
        folder = self.view.place(os.path.dirname(place.path))
        inside = self.view.is_inside(place, root)
        can_be_made = intent in MAKING and self.view.is_inside(folder, root)
        if (inside and intent == "create") or (kind in ("scratch", "image") and (inside or can_be_made)):
            return None
        exists = self.view.is_on_host(place)
        if not (inside or exists or can_be_made or (intent in MAKING and self.view.is_on_host(folder))):
            return None
        if kind == "protect" or place.mount.target in self.hidden or place.mount.why == "filesystem.protect":
            return self._masked(action, place, place.mount)
        if "__pycache__" in place.path.split("/"):  # Python tries at each import, and does without
            return None
        return self._ungranted(
            action, place, place.path if exists and intent not in UNLINKING else folder.path
        )

    def _is_probe(self, path: str) -> bool:
        if self.with_probes:
            return False
        if (path + "/").startswith(PROBED) or path == "/run":  # on the way to systemd's user records
            return True
        return any(
            name in PROJECT_MARKERS and within(self.plan.workspace, folder)
            for folder, name in map(os.path.split, ancestry(path))
        )

    def _masked(self, action: str, place: Place, mask: Mount) -> Denial:
        code = "hidden" if mask.target in self.hidden else "protected"
        state = code if mask.why.startswith("filesystem.") else f"{code} ({mask.why})"
        reason = (
            f"the path is {state}"
            if within(place.path, mask.target)
            else f"it leads to a path that is {state}"
        )
        entry = shlex.quote(mask.target.removeprefix(self.plan.workspace + "/"))
        rule = None
        if mask.why in ("filesystem.hide", "filesystem.protect"):
            rule = mask.why
            remedy = f"remove the entry that covers {entry} from --{rule.partition('.')[2]} or {rule}"
        elif mask.target in self.plan.project.secrets:
            remedy = f"add --{'read' if action == 'file:read' else 'write'} {shlex.quote(mask.target)}"
        elif mask.why == host_run.GIT and within(place.path, mask.target):
            remedy = f"add --write {shlex.quote(mask.target)}"
        else:
            remedy = "do this outside the sandbox"
        return Denial(action, _text(place.path), code, rule, reason, _text(remedy))

    def _ungranted(self, action: str, place: Place, grant: str) -> Denial:
        writing = action != "file:read"
        if writing and place.mount.kind in ("read", "system", "stand_in", "tracked", "packaged"):
            code, reason = "read_only", "the path is read-only in the sandbox"
        else:
            code, reason = "not_granted", "the path is not granted to the sandbox"
        if writing and self.plan.mode == "read-only" and within(place.path, self.plan.workspace):
            remedy = WRITABLE_MODE
        else:
            remedy = self.remedy_for(grant, writing=writing)
        return Denial(action, _text(place.path), code, None, reason, _text(remedy))

    def remedy_for(self, grant: str, *, writing: bool) -> str:
        kind = "write" if writing else "read"
        if self.view.blind:
            return f"if the command should have it, grant it in filesystem.{kind}"
        try:
            real = grants.resolve(Host(), f"filesystem.{kind}", grant, self.state).real
        except PolicyError as refusal:
            return f"{NO_GRANT}: {refusal.message}"
        if not os.access(grant, os.W_OK if writing else os.R_OK):
            return "no grant would help: your user cannot do this outside the sandbox either"
        if real in TOO_WIDE or within(grants.caller_home(os.environ), real):
            return f"{shlex.quote(grant)} is too wide to grant: name a path inside it with --{kind}"
        return f"add --{kind} {shlex.quote(grant)}"


def grant_in(remedy: str) -> str | None:
    """The path that one of the remedies above offers to grant, or calls too wide."""
    try:
        words = shlex.split(remedy)
    except ValueError:
        return None
    if len(words) == 3 and words[0] == "add" and words[1] in ("--read", "--write"):
        return words[2]
    return words[0] if words[1:4] == ["is", "too", "wide"] else None


def _text(path: str) -> str:
    """A file name need not be UTF-8, but a record must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
