"""The two credentials: one runs commands, and the other answers approvals."""

import hmac
import json
import os
import re
import secrets
import stat
from dataclasses import dataclass, field
from typing import Literal

from fumehood.apps.service.refusal import Refusal
from fumehood.errors import SetupError
from fumehood.evidence.state import cause

Role = Literal["run", "approver"]
TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]{16,512}")
MAX_FILE = 4096
FRESH = "remove the file, and a new one is made with a random token"


@dataclass(frozen=True)
class Tokens:
    run: str | None = field(repr=False)
    approver: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.run and self.run == self.approver:
            raise SetupError(
                "the run token and the approver token are the same", "give each a file of its own"
            )

    def admit(self, authorization: str | None, roles: tuple[Role, ...]) -> None:
        if authorization is None and self.run is None and "run" in roles:
            return  # the Unix socket's permissions are the access control
        if roles == ("approver",) and self.approver is None:
            raise Refusal(403, "this server has no approver token", "start it with --approver-token-file")
        scheme, _, given = (authorization or "").partition(" ")
        is_bearer = scheme.lower() == "bearer"
        for role, token in (("run", self.run), ("approver", self.approver)):
            if token and is_bearer and hmac.compare_digest(given.strip().encode(), token.encode()):
                if role not in roles:
                    raise Refusal(403, f"the {role} token cannot do this", f"use the {roles[0]} token")
                return
        raise Refusal(
            401, "the token is missing or wrong", f"send the {roles[0]} token: Authorization: Bearer TOKEN"
        )


def create_if_missing(path: str) -> bool:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_urlsafe(32) + "\n")
    except FileExistsError:
        return False
    except OSError as error:
        raise SetupError(f"cannot make the token file {path}: {cause(error)}", "check its folder") from None
    return True


def read_token(path: str) -> str:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise SetupError(f"the token file {path} is not a plain file", "name a file")
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE)
    except OSError as error:
        raise SetupError(f"cannot read the token file {path}: {cause(error)}", "check the path") from None
    if found.st_uid not in (0, os.geteuid()):
        raise SetupError(f"the token file {path} belongs to another user (uid {found.st_uid})", FRESH)
    if found.st_mode & 0o027:
        raise SetupError(f"other users can read or change the token file {path}", f"chmod 600 {path}")
    if found.st_nlink > 1:
        raise SetupError(f"the token file {path} has a hard link, which a sandbox might see", FRESH)
    token = raw.decode(json.detect_encoding(raw), errors="replace").strip()
    if not TOKEN.fullmatch(token):
        raise SetupError(f"{path} must hold one token: 16 to 512 letters, digits or ._~+/=-", FRESH)
    return token
