"""The forms of `image`. Names follow Docker's grammar and its rules for short names."""

import re
from collections.abc import Sequence

import msgspec

from fumehood.environment.images import places
from fumehood.errors import PolicyError
from fumehood.policy.environment import LOCAL_FORMS, MAX_REFERENCE

HUB = "docker.io"
MAX_NAME = 255  # of a registry and repository together
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
REGISTRY = rf"(?:{LABEL}(?:\.{LABEL})*|\[[0-9a-f:]+\])(?::([0-9]{{1,5}}))?"
COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
FORMS = "write NAME[:TAG], NAME@sha256:..., oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE"


class Remote(msgspec.Struct, frozen=True):
    registry: str
    repository: str
    tag: str  # empty if there is a digest
    digest: str

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}" + (f"@{self.digest}" if self.digest else f":{self.tag}")


class Local(msgspec.Struct, frozen=True):
    form: str
    path: str  # absolute, and with no link
    tag: str  # which of its images; empty for the only one
    digest: str  # what that must be

    def __str__(self) -> str:
        return (
            f"{self.form}:{self.path}"
            + f":{self.tag}" * bool(self.tag)
            + f"@{self.digest}" * bool(self.digest)
        )


def parse(reference: str, writable: Sequence[str] = ()) -> Remote | Local:
    if not (isinstance(reference, str) and 0 < len(reference) <= MAX_REFERENCE and reference.isprintable()):
        raise _refusal(reference, "it is not one line of text")
    form, colon, rest = reference.partition(":")
    if not (colon and form in LOCAL_FORMS):
        return remote(reference)
    place, at, digest = rest.rpartition("@")
    if at and digest.startswith(("sha256:", "sha512:")):
        _check_digest(reference, digest)
    else:
        place, digest = rest, ""
    path, _, tag = place.partition(":")  # as in skopeo, a tag may have colons and a path may not
    if not path:
        raise _refusal(reference, "it has no path")
    if not (path := places.resolve(path, writable)).isprintable():
        raise _refusal(reference, "its real path is not printable text", "move the image")
    return Local(form, path, tag, digest)


def remote(reference: str) -> Remote:
    if "://" in reference:
        remedy = "leave out the scheme; for a login, use `docker login` or `podman login`"
        raise PolicyError("an image's name is not a URL", remedy)  # which may hold a password
    name, at, digest = reference.partition("@")
    if at and "/" in digest:
        raise PolicyError("an image's name cannot hold a login", "use `docker login` or `podman login`")
    if at:
        _check_digest(reference, digest)
    if name.startswith(("/", ".", "~")):
        raise _refusal(reference, "it is a path", "put oci:, oci-archive: or docker-archive: in front")
    if re.fullmatch(r"(sha256:)?[0-9a-f]{64}", name):
        raise _refusal(reference, "it is only a digest", "write NAME@sha256:...")
    registry, slash, path = name.partition("/")
    if not (
        slash and ({".", ":"} & set(registry) or registry == "localhost" or registry != registry.lower())
    ):
        registry, path = HUB, name
    repository, colon, tag = path.partition(":")
    registry = HUB if registry.lower() == f"index.{HUB}" else registry.lower()
    if registry == HUB and "/" not in repository:
        repository = f"library/{repository}"
    if len(registry) + len(repository) >= MAX_NAME:
        raise _refusal(reference, f"its name is longer than {MAX_NAME} characters")
    if not (host := re.fullmatch(REGISTRY, registry)) or not 0 < int(host[1] or 443) < 65536:
        raise _refusal(reference, "its registry is not HOST or HOST:PORT")
    if not all(re.fullmatch(COMPONENT, part) for part in repository.split("/")):
        raise _refusal(reference, "a name has only lower-case letters and digits, joined by . _ - or /")
    if colon and not re.fullmatch(TAG, tag):
        raise _refusal(reference, "a tag has 1 to 128 letters, digits, dots, dashes and underscores")
    return Remote(registry, repository, "" if digest else tag or "latest", digest)


def _check_digest(reference: str, digest: str) -> None:
    if not re.fullmatch(DIGEST, digest):
        raise _refusal(reference, "a digest is sha256: and 64 lower-case hexadecimal digits")


def _refusal(reference: object, why: str, remedy: str = FORMS) -> PolicyError:
    return PolicyError(f"{ascii(reference)[:300]} cannot name an image: {why}", remedy)
