"""Anthropic's sandbox runtime. Its library is used, as the command has no request filter or violation log.

The method and path rules are the driver's own `filterRequest`, which ignores override headers. srt blocks
Unix sockets on purpose, and serves only clients that use a proxy.
"""

import os
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from fumehood.apps.probe.adapters.peer import DRIVERS, Library, existing, in_workspace, temporary
from fumehood.apps.probe.runtime import SECRET_VARIABLE, Invocation


class Srt(Library):
    name = "srt"
    install = "npm install -g @anthropic-ai/sandbox-runtime; apt install bubblewrap socat ripgrep"
    supports = frozenset(
        {"cancel", "read_only", "read", "hide", "protect", "service", "denials", "capabilities"}
        | {"network.disabled", "network.proxy"}
    )

    def package(self) -> Path:
        """The command is a link to dist/cli.js in the package."""
        for name in ("srt", "node", "bwrap", "socat", "rg"):
            self.program(name)
        folder = Path(self.program("srt")).resolve().parent.parent
        if not (folder / "dist/index.js").is_file() or not (folder / "package.json").is_file():
            raise self.missing("the npm package behind the srt command")
        return folder

    def version(self) -> str:
        return str(msgspec.json.decode((self.package() / "package.json").read_bytes())["version"])

    def driver(self) -> list[str]:
        return [self.program("node"), str(DRIVERS / "run_srt.mjs"), str(self.package() / "dist/index.js")]

    def environment(self, request: Invocation) -> dict[str, str]:
        return super().environment(request) | {"CLAUDE_CODE_TMPDIR": temporary(request)}

    def settings(self, request: Invocation) -> dict[str, object]:
        """Its README's recipe for workspace-only access: deny where the user's files are, then reopen."""
        private = existing("/home", "/root", os.path.dirname(request.workspace))
        secret: dict[str, object] = {"name": SECRET_VARIABLE, "mode": "deny"}
        allowed = list(request.allow)
        if request.service:
            url = urlsplit(request.service.url)
            secret |= {"mode": "mask", "injectHosts": [url.hostname]}
            allowed.append(url.netloc)
        return {
            "network": {"allowedDomains": allowed, "deniedDomains": []},
            "filesystem": {
                "denyRead": [*private, *in_workspace(request, request.hide)],
                "allowRead": [request.workspace, str(self.package()), *request.read],
                "allowWrite": [temporary(request), *([] if request.read_only else [request.workspace])],
                "denyWrite": in_workspace(request, request.protect),
            },
            # The probe's servers speak plain HTTP.
            "credentials": {"envVars": [secret], "allowPlaintextInject": True},
        }
