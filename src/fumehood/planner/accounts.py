"""Who a command is in an image. The account files are untrusted text, and no library is asked."""

import re
from typing import NamedTuple

from fumehood.environment.lookup import Tree
from fumehood.errors import PolicyError
from fumehood.policy.reader import shown

MAX_ID = (1 << 32) - 2
NAME = r"\w[\w.@$-]{0,63}"


class Account(NamedTuple):
    uid: int
    gid: int
    name: str = ""  # empty if the image has no entry
    home: str = ""


def account_in(tree: Tree, wanted: str, what: str) -> Account:
    """`wanted` is USER[:GROUP], by name or number, as in Docker. `what` names it in a refusal."""
    user, _, group = wanted.partition(":")
    user = user or "0"
    users = [
        Account(uid, gid, row[0] if re.fullmatch(NAME, row[0], re.ASCII) else "", row[5])
        for row in _rows(tree, "/etc/passwd", 6)
        if (uid := _number(row[2])) is not None and (gid := _number(row[3])) is not None
    ]
    number = _number(user)
    found = next((it for it in users if (it.name == user if number is None else it.uid == number)), None)
    if found is None and user in ("root", "0"):
        found = Account(0, 0, "root", "/root")
    elif found is None and number is not None:
        found = Account(number, 0)
    elif found is None:
        raise _unknown(what, "user", user, "/etc/passwd")
    if not group:
        return found
    numbers = [group, *(row[2] for row in _rows(tree, "/etc/group", 3) if row[0] == group)]
    for gid in map(_number, numbers + ["0"] * (group == "root")):
        if gid is not None:
            return found._replace(gid=gid)
    raise _unknown(what, "group", group, "/etc/group")


def _rows(tree: Tree, path: str, least: int) -> list[list[str]]:
    rows = (line.split(":") for line in tree.read(path).decode(errors="replace").split("\n"))
    return [row for row in rows if len(row) >= least]


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) and int(text) <= MAX_ID else None


def _unknown(what: str, kind: str, name: str, path: str) -> PolicyError:
    return PolicyError(
        f"{what}: the image has no {kind} {shown(name)} in its {path}",
        "set environment.user to an account that it has, or to a number",
    )
