"""What fails in an image for lack of a program, a second user or a capability. No host toolchain helps."""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fumehood.api.hints.clues import Clue
from fumehood.api.hints.inquiry import Hint, Inquiry
from fumehood.api.hints.programs import NAME, NOT_FOUND, names_in, on_callers_path, start_of
from fumehood.workspace.files.host import within_any

if TYPE_CHECKING:
    from fumehood.environment.lookup import Tree

INSTALL = "install it in environment.setup, or use an image that has it"
LIBRARY = re.compile(rf"(?<!\S){NAME}: cannot open shared object file")
ONE_USER = "an image has one user, so a program cannot change from root to another"
AS_ANOTHER = (
    "set environment.user to the user that it needs, and start it directly, with its data in a new folder"
)
REFUSES_ROOT = (
    r'Could not change user id|"root" execution of the PostgreSQL|^chroot\(.{1,200}\[preauth\]'
    r"|permanently_set_uid: |(?i:(?:failed|unable) to drop (?:root|privileges))"
    r"|(?i:(?:must not|cannot|can't|refusing to) (?:be )?(?:run|start)(?: \w{1,40})? as root)"
)
AS_ROOT = {
    REFUSES_ROOT: Hint(ONE_USER, AS_ANOTHER),
    r"^userdel: .{1,200} not owned by ": Hint("an image's one user owns every file", "use userdel --force"),
    r"^mknod: .{1,200}: (?:Operation not permitted|Permission denied)|^(?:mount|chroot): .{0,200}"
    r"(?:[Pp]ermission denied|Operation not permitted)": Hint(
        "root in an image has no capability, so it cannot mount, chroot or make a device",
        "leave that step out, or do it when the image is built",
    ),
}
AS_USER = {
    r"requires superuser privilege|Only root (?:may|can)|(?i:must be (?:run as )?root|are you root)"
    r"|has to be run with superuser|^sudo: .*(?:no new privileges|owned by uid|effective uid is not 0)": Hint(
        "the user is not root, and nothing in a sandbox can become root; sudo only gets past dpkg's check",
        'set environment.user = "root" for that step',
    )
}
ON_SHARED_KEY = Hint(
    "an image's one user owns every file, so a key that root shared with a group now counts as too open",
    "run chmod 600 on it, as in environment.setup",
)
ON_CERTIFICATE = Hint(
    "the image does not trust that server's certificate",
    "install ca-certificates in environment.setup, or name the server's root in network.ca_file",
)
CERTIFICATE = r"unable to get local issuer certificate|No system certificates available|issuer is unknown"
ON_SET_ID = Hint(
    "when root starts a sandbox, no file in it may get a set-ID bit", "start it as an ordinary user"
)
ON_MODES = Hint(
    "root in an image has no capability, so a file's mode binds it too", "run chmod u+rw on it first"
)


def limits_of_one_user(inquiry: Inquiry, lines: list[str]) -> Iterator[Hint]:
    """Also after a success: a package whose service cannot be set up is often installed all the same."""
    for words, hint in (AS_USER if inquiry.plan.uid else AS_ROOT).items():
        if any(map(re.compile(words).search, lines)):
            yield hint


def missing_from_image(inquiry: Inquiry, lines: list[str]) -> Iterator[Hint]:
    by_a_shell = names_in(NOT_FOUND, [line for line in lines if "not found" in line])
    for name in names_in(NOT_FOUND, lines):
        if "/" not in name:
            # Other messages are the same for a file of data.
            if name in by_a_shell or (not inquiry.blind and on_callers_path(inquiry, name)):
                yield Hint(f"{name} is not on the image's PATH", INSTALL)
        elif (path := _interpreter(inquiry, name)) and not (inquiry.has(path) or _image(inquiry).mode(path)):
            yield Hint(f"{name} is run by {path}, which is not in the image", INSTALL)
    for name in names_in(LIBRARY, lines):
        yield Hint(f"{name} is not in the image", INSTALL)
    if any(map(re.compile(CERTIFICATE).search, lines)):
        yield ON_CERTIFICATE


def _image(inquiry: Inquiry) -> "Tree":
    """As it was at the start."""
    assert inquiry.refusals.view.image
    return inquiry.refusals.view.image


def _is_hidden(inquiry: Inquiry, path: str) -> bool:
    return bool(inquiry.plan.image and within_any(path, inquiry.plan.image.hidden))


def _interpreter(inquiry: Inquiry, script: str) -> str:
    if (place := inquiry.place(script)) and place.mount.kind == "image":
        start = b"" if _is_hidden(inquiry, place.path) else _image(inquiry).read(place.path, 512)
    else:
        start = start_of(inquiry, script) if inquiry.has(script) else b""
    found = re.match(rb"#![ \t]*(/[!-~]{1,255})", start)
    return found[1].decode() if found else ""


def refused_changes(inquiry: Inquiry, clues: list[Clue], lines: list[str]) -> Iterator[Hint]:
    said = "\n".join(lines)
    is_set_id = re.search(
        r"(?:(?:changing|setting) permissions|[Ff]ailed to create).{1,300}not permitted", said
    )
    if is_set_id and os.geteuid() == 0:
        yield ON_SET_ID
    if re.search(r"private key file .{1,300} has group or world access", said):
        yield ON_SHARED_KEY
    places = (inquiry.place(name) for clue in clues if clue.error == "denied" for name in clue.names[:1])
    own = [place.path for place in places if place and place.mount.kind == "image"]
    if hidden := [path for path in own if _is_hidden(inquiry, path)]:
        yield Hint(
            f"{hidden[0]} is hidden by filesystem.hide", "remove that entry if the command may read it"
        )
        return
    is_run = inquiry.exit_code == 126  # a file that is not executable
    if own and not (inquiry.plan.uid or is_run or "mknod: " in said):
        yield ON_MODES
