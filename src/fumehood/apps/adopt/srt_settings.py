"""An srt settings file, read with its types checked, and notes on what became of each key."""

import os
from typing import Any

from fumehood.errors import PolicyError
from fumehood.policy.document import Document
from fumehood.policy.reader import nearest

MAX_ITEMS = 1000  # in one list; each path is tried against the planner
MAX_ENTRY = 4000

NOT_ON_LINUX = "has no effect on Linux"
SRT_ITSELF = "sets up srt's own helper programs, and Fumehood has none"
WEAKER = "Fumehood has no weaker mode"
SOCKETS = "sockets work inside; for one of the host's, name it in filesystem.write"
SIGNING = 'define a service with protocol = "aws"'
# The keys that only widen or tune srt, so that to leave them out is safe.
LEFT_OUT = {
    "network.allowUnixSockets": f"srt ignores it on Linux; {SOCKETS}",
    "network.allowAllUnixSockets": SOCKETS,
    "network.allowLocalBinding": "commands can always listen inside; network.publish opens a port outside",
    "network.allowMachLookup": NOT_ON_LINUX,
    "network.deniedDomainReasons": "Fumehood words its own denials",
    "network.strictAllowlist": "the list is always strict",
    "network.tlsTerminate": "allowed hosts pass unread; define a service to decide each call",
    "filesystem.disabled": "files are always confined, and the lists were carried over regardless",
    "filesystem.allowGitConfig": 'to allow it, add ".git/config" to filesystem.write, and do not protect it',
    "credentials.allowPlaintextInject": "a secret goes over plain HTTP only to loopback",
    "credentials.awsPairs": SIGNING,
    "credentials.sigv4": SIGNING,
    "ignoreViolations": "no denial is left out of the log",
    "git": "the sandbox has its own git settings",
    **dict.fromkeys(("enableWeakerNestedSandbox", "enableWeakerNetworkIsolation"), WEAKER),
    **dict.fromkeys(("allowAppleEvents", "allowPty", "windows"), NOT_ON_LINUX),
    **dict.fromkeys(("ripgrep", "seccomp", "bwrapPath", "socatPath", "javaAgentJarPath"), SRT_ITSELF),
}
SECTIONS = ("network", "filesystem", "credentials")


class Settings:
    """Each key is taken once. `finish` lists those that nobody took."""

    def __init__(self, data: object, name: str) -> None:
        self.name = name
        self.dropped: list[str] = []
        self.stricter: list[str] = []
        self.wider: list[str] = []
        self._known = [*LEFT_OUT]
        if not isinstance(data, dict) or not any(section in data for section in SECTIONS):
            remedy = 'give a JSON file with "network" or "filesystem" at its top, like ~/.srt-settings.json'
            raise PolicyError(f"{name}: these are not srt settings", remedy)
        self._left: dict[tuple[str, ...], Any] = {}
        for key, value in data.items():
            if key not in SECTIONS:
                self._left[key,] = value
            elif isinstance(value, dict):
                self._left |= {(key, inner): item for inner, item in value.items()}
            else:
                raise self.wrong(key, "an object")

    @classmethod
    def load(cls, path: str) -> "Settings":
        if not os.path.exists(path):
            raise PolicyError(f"{path}: no such file", "name srt's settings, by default ~/.srt-settings.json")
        document = Document(path)
        if not document.text.lstrip().startswith("{"):
            raise PolicyError(f"{document.name}: not a JSON object", "name srt's settings, not a policy")
        return cls(document.data, document.name)

    def wrong(self, key: str, wanted: str) -> PolicyError:
        return PolicyError(f"{self.name}: {key}: expected {wanted}", "correct it; srt would refuse it too")

    def take(self, key: str) -> Any:
        self._known.append(key)
        return self._left.pop(tuple(key.split(".")), None)

    def items(self, key: str) -> list[Any]:
        value = self.take(key)
        if value is not None and not isinstance(value, list):
            raise self.wrong(key, "a list")
        if len(value or ()) > MAX_ITEMS:
            raise PolicyError(f"{self.name}: {key}: over {MAX_ITEMS} entries", "use wildcards or folders")
        return value or []

    def texts(self, key: str) -> list[str]:
        return list(dict.fromkeys(self.text(key, item) for item in self.items(key)))

    def text(self, key: str, item: object) -> str:
        if not isinstance(item, str) or not item.strip() or len(item) > MAX_ENTRY:
            raise self.wrong(key, f"strings of 1 to {MAX_ENTRY} characters")
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in item):
            raise self.wrong(key, "valid Unicode, with no NUL")
        return item

    def credentials(self, key: str, field: str) -> list[tuple[str, bool]]:
        """Each one's name or path, and whether srt masks it."""
        entries = self.items(key)
        if not all(isinstance(entry, dict) and entry.get("mode") in ("deny", "mask") for entry in entries):
            raise self.wrong(key, f'objects with "{field}", and a "mode" of "deny" or "mask"')
        return [(self.text(key, entry.get(field)), entry["mode"] == "mask") for entry in entries]

    def finish(self) -> None:
        for key in map(".".join, self._left):
            near = nearest(key[:200], self._known)
            unknown = "not a key that is known here" + (f"; did you mean {near}?" if near else "")
            self.dropped.append(f"{key}: {LEFT_OUT.get(key, unknown)}")
