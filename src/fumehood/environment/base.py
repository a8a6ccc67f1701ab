"""What a sandbox's root starts from: an image, with any set-up steps and snapshot on top."""

import msgspec


class Base(msgspec.Struct, frozen=True):
    layers: tuple[str, ...]  # IDs in the layer store, the lowest first
    reference: str = ""  # the image, as it was named
    digest: str = ""  # of the image's manifest
    env: dict[str, str] = {}  # the image's ENV
    workdir: str = ""  # its WORKDIR
    user: str = ""  # its USER: a name or number, then perhaps a colon and a group
    steps: tuple[str, ...] = ()  # of the set-up, each as its cache key and its text
    notes: tuple[str, ...] = ()  # what set-up has to tell the user
    outputs: tuple[bytes, ...] = ()  # what set-up wrote in the workspace's folder, by paths from there
    is_tainted: bool = False  # a step read from an untrusted service
    linked: bytes = b""  # a path that a snapshot saved as one of several names of a file
    subfolder: str = ""  # of a workspace, where commands start
