"""The `[environment]` table: the image that is a sandbox's root, and how it is set up."""

import os

import msgspec
from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.policy.reader import ListOf, MapOf, Table, expected, path, shown, text, text_like, variable

MAX_REFERENCE = 4096
LOCAL_FORMS = ("oci", "oci-archive", "docker-archive")  # these name a path


class Environment(msgspec.Struct, frozen=True):
    #: the root: `NAME[:TAG]`, `NAME@DIGEST`, `oci:DIR[:TAG]`, `oci-archive:FILE` or `docker-archive:FILE`
    image: str | None = None
    setup: tuple[str, ...] = ()  #: shell commands that run once, and whose result is cached
    inputs: tuple[str, ...] = ()  #: the workspace files that set-up sees, and that its cache depends on
    dockerfile: str | None = None  #: builds the root, in place of `image`
    context: str | None = None  #: the folder that the Dockerfile copies from; default: its own
    args: dict[str, str] = {}  #: values for the Dockerfile's `ARG`s
    target: str | None = None  #: the Dockerfile's stage to build; default: the last
    user: str | None = None  #: `USER[:GROUP]` inside, by name or number; default: the image's, or else root
    #: take the root, variables, commands and ports from this devcontainer.json; true finds the workspace's
    devcontainer: str | bool = False
    devcontainer_ignore: tuple[str, ...] = ()  #: keys of that file to do without, such as `"features"`
    #: patterns for the images that a Dockerfile or devcontainer.json may name with no question
    allow_images: tuple[str, ...] = ()

    @property
    def has_root(self) -> bool:
        """Whether the root is an image's, and not made from the host's system."""
        return self.image is not None or self.dockerfile is not None or bool(self.devcontainer)

    def over(self, earlier: "Environment", keys: set[str], folder: str) -> "Environment":
        """After a document has set `keys`: a later root replaces an earlier one of either kind."""
        result = self
        if "image" in keys and "dockerfile" not in keys and earlier.dockerfile:
            unset = {key: getattr(Environment(), key) for key in {"dockerfile", *FOR_DOCKERFILE} - keys}
            result = replace(result, **unset)
        if "dockerfile" in keys and "image" not in keys:
            result = replace(result, image=None)
        if "image" in keys and result.image:
            result = replace(result, image=anchored(result.image, folder))
        if "allow_images" in keys:
            result = replace(result, allow_images=tuple(anchored(one, folder) for one in result.allow_images))
        return result

    def check(self) -> None:
        if self.image and self.dockerfile:
            raise PolicyError(
                "environment.image cannot go with environment.dockerfile",
                "remove one; a Dockerfile names its image in FROM",
            )
        for key in FOR_DOCKERFILE:
            if getattr(self, key) and not self.dockerfile:
                raise PolicyError(
                    f"environment.{key}: only a Dockerfile uses it",
                    "add environment.dockerfile, or remove it",
                )

    @property
    def is_fixed(self) -> bool:
        """Whether there is an image, which no workload, file of the workspace or client can choose."""
        if not self.image or self.devcontainer or self.allow_images:
            return False
        is_pinned = self.image.rpartition("@")[2].startswith(("sha256:", "sha512:"))
        return is_pinned or self.image.partition(":")[0] not in LOCAL_FORMS

    def require_root(self) -> None:
        """Not checked at load, since a flag may yet name the image."""
        for key in ("setup", "inputs", "user"):
            if getattr(self, key) and not self.has_root:
                raise PolicyError(
                    f"environment.{key}: only a sandbox with an image uses it",
                    'add --image, or image = "..." under [environment]; or remove it',
                )


FOR_DOCKERFILE = ("context", "args", "target")


def anchored(reference: str, folder: str) -> str:
    """A local image's relative path starts at the policy file's folder."""
    form, _, place = reference.partition(":")
    if form not in LOCAL_FORMS or not place:
        return reference
    place = os.path.expanduser(place)
    return f"{form}:{os.path.join(folder, place.removeprefix('./'))}"


def _reference(value: object) -> str:
    name = text(value)
    if not (0 < len(name) <= MAX_REFERENCE and name.isprintable() and name == name.strip()):
        raise PolicyError(f"{shown(name)} cannot name an image", 'write one such as "python:3.12-slim"')
    return name


def _step(value: object) -> str:
    if not (command := text(value)).strip():
        raise PolicyError("the command is empty", "remove it")
    return command


_account = text_like(
    r"\w[\w.@$-]{0,63}(:\w[\w.@$-]{0,63})?",
    "{} is not a user",
    'write a name or number, and perhaps a group: "node", or "1000:1000"',
)


def _user(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise expected("a name or number", value, 'write one such as "node", or 1000')
    return _account(str(value))


ENVIRONMENT = Table(
    Environment,
    {
        "image": _reference,
        "setup": ListOf(_step),
        "inputs": ListOf(path),
        "dockerfile": path,
        "context": path,
        "args": MapOf(variable, text),
        "target": text_like(r"[\w.-]{1,128}", "{} is not a stage's name", "write the name that follows AS"),
        "user": _user,
        "devcontainer": lambda value: value if isinstance(value, bool) else path(value),
        "devcontainer_ignore": ListOf(text),
        "allow_images": ListOf(_reference),
    },
)
