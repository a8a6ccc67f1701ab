"""Extended attributes and ACLs. Only those that give no privilege ever pass between a stage and the host."""

import errno
import os
import struct
from contextlib import suppress

from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import MISSING

Attributes = dict[bytes, bytes]
ACCESS_ACL, DEFAULT_ACL = b"system.posix_acl_access", b"system.posix_acl_default"
# Layered file systems take these for whiteouts, redirections, owners and modes.
LAYERING = (b"user.overlay.", b"user.fuseoverlayfs.", b"user.containers.", b"user.rootlesscontainers")
# The host's own labels. Unlike a capability or a signature, they do not vouch for the content.
LABELS = (b"security.selinux", b"security.SMACK64", b"system.nfs4_acl")
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32
HEADER, ENTRY = 4, struct.Struct("<HHI")  # an ACL is a version, then a tag, permissions and an ID for each


def is_carried(name: bytes) -> bool:
    return name in (ACCESS_ACL, DEFAULT_ACL) or (name.startswith(b"user.") and not name.startswith(LAYERING))


def _names(file: int | str) -> list[bytes]:
    try:
        return [os.fsencode(name) for name in os.listxattr(file, follow_symlinks=isinstance(file, int))]
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOENT):
            raise
        return []


def _values(file: int | str, names: list[bytes]) -> Attributes:
    found = {}
    for name in sorted(names):
        try:
            found[name] = os.getxattr(file, name, follow_symlinks=isinstance(file, int))
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EACCES, errno.ENOENT):
                raise
    return found


def read(file: int | str) -> Attributes:
    """Of a descriptor, or a path whose last name is not followed. An ACL comes without the mode's bits."""
    found = _values(file, list(filter(is_carried, _names(file))))
    if ACCESS_ACL in found:
        found[ACCESS_ACL] = with_mode(found[ACCESS_ACL], 0)
    return found


def read_at(at: int, name: str) -> Attributes:
    return read(f"/proc/self/fd/{at}/{name}")


def read_beneath(top: str, path: str) -> Attributes:
    try:
        with nofollow.holder(top, path) as (at, name):
            return read_at(at, name)
    except MISSING:
        return {}


def write(fd: int, wanted: Attributes, mode: int) -> None:
    """Gives the open file exactly these attributes, whatever it inherited, and then this mode."""
    present = read(fd)
    if present != wanted:
        os.fchmod(fd, os.fstat(fd).st_mode & 0o7700 | 0o600)  # user attributes need write permission
        for name in present.keys() - wanted.keys():
            os.removexattr(fd, name)
        for name, value in wanted.items():
            try:
                os.setxattr(fd, name, with_mode(value, 0o700) if name == ACCESS_ACL else value)
            except OSError as error:
                # On a disk without user attributes, the command could not have set them either.
                if error.errno != errno.EOPNOTSUPP or not name.startswith(b"user."):
                    raise
    os.fchmod(fd, mode)


def copy_labels(at: int, name: str, target: int) -> None:
    """From one of the host's files to the file that will replace it."""
    source = f"/proc/self/fd/{at}/{name}"
    names = [n for n in _names(source) if n in LABELS or n.startswith(b"trusted.")]
    for label, value in _values(source, [n for n in names if not n.startswith(b"trusted.overlay.")]).items():
        with suppress(PermissionError, FileNotFoundError):
            os.setxattr(target, label, value)


def _entries(acl: bytes) -> list[tuple[int, int, int]]:
    """The kernel wrote it, and has checked its shape."""
    return list(ENTRY.iter_unpack(acl[HEADER:]))


def with_mode(acl: bytes, mode: int) -> bytes:
    """As chmod would leave it."""
    entries = _entries(acl)
    group = MASK if any(tag == MASK for tag, _, _ in entries) else OWNING_GROUP
    shifts = {OWNER: 6, group: 3, OTHER: 0}
    return acl[:HEADER] + b"".join(
        ENTRY.pack(tag, mode >> shifts[tag] & 7 if tag in shifts else allowed, who)
        for tag, allowed, who in entries
    )


def mode_without(acl: bytes, mode: int) -> int:
    """The widest mode that, with no ACL, gives nobody more than this mode with this ACL does."""
    mask, group, other = mode >> 3 & 7, mode >> 3 & 7, mode & 7
    for tag, allowed, _ in _entries(acl):
        if tag in (USER, OWNING_GROUP):
            group &= allowed
        if tag in (USER, GROUP):
            other &= allowed & mask
    return mode & ~0o77 | group << 3 | other


def inherit(earlier: Attributes, own: Attributes) -> Attributes:
    """For a file that took another's place, as with `sed -i`.

    A sandbox maps one user and one group, so no program inside can copy an ACL that names others.
    """
    found = earlier | own
    ours = {(USER, os.geteuid()), (GROUP, os.getegid())}
    for name in earlier.keys() & {ACCESS_ACL, DEFAULT_ACL}:
        if any(tag in (USER, GROUP) and (tag, who) not in ours for tag, _, who in _entries(earlier[name])):
            found[name] = earlier[name]
    return found


def differences(before: Attributes, after: Attributes) -> list[str]:
    """In words, for a summary."""
    words = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            what = {ACCESS_ACL: "ACL", DEFAULT_ACL: "default ACL"}.get(name)
            done = "removed" if name not in after else _acl_text(name, after[name]) if what else "set"
            words.append(f"{what or 'attribute ' + os.fsdecode(name)} {done}")
    return words


def _acl_text(name: bytes, acl: bytes) -> str:
    kinds = {OWNER: "u", USER: "u", OWNING_GROUP: "g", GROUP: "g", MASK: "m", OTHER: "o"}
    return ",".join(
        f"{kinds[tag]}:{who if tag in (USER, GROUP) else ''}:"
        + "".join(letter if allowed & bit else "-" for letter, bit in zip("rwx", (4, 2, 1), strict=True))
        for tag, allowed, who in _entries(acl)
        if name == DEFAULT_ACL or tag in (USER, OWNING_GROUP, GROUP)
    )
