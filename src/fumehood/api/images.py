"""The image store, as `Store` and a launch use it."""

import os
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from fumehood.api.parameters import Path
    from fumehood.environment.images.progress import OnProgress
    from fumehood.environment.images.upkeep import StoredImage
    from fumehood.policy import Policy

    class Launch(Protocol):
        """The part of a `LaunchSpec` that says where its workloads write."""

        @property
        def workspace(self) -> Path | None: ...

        @property
        def policy(self) -> Policy: ...


def writable_folders(spec: "Launch") -> list[str]:
    """Where this launch's workloads, or earlier ones, may have left a link or a program."""
    workspace = [] if spec.workspace is None else [os.fsdecode(spec.workspace)]
    paths = (os.path.join(*workspace, os.path.expanduser(path)) for path in spec.policy.filesystem.write)
    return [path for path in (*workspace, *paths) if "\0" not in path]  # the planner refuses those


def pull(state: str, reference: str, on_progress: "OnProgress | None") -> "StoredImage":
    from fumehood.environment.images import places, pulling, references, upkeep

    # The current folder is likely a workspace, unless it holds the home folder.
    writable = [] if places.is_beneath(os.path.expanduser("~"), ["."]) else ["."]
    record = pulling.pull(state, references.parse(reference, writable), on_progress, writable, refresh=True)
    return upkeep.describe(state, record)


def remove(state: str, reference: str) -> "list[StoredImage]":
    from fumehood.environment.images import pulling, upkeep

    with pulling.reporting("cannot remove the image"):
        return upkeep.remove(state, reference)


def prune(state: str, older_than: float | None) -> list[str]:
    if not any(os.path.exists(f"{state}/{name}") for name in ("images", "layers", "snapshots")):
        return []
    from fumehood.environment.images import pulling, upkeep

    with pulling.reporting("cannot prune images"):
        return upkeep.prune(state, older_than)
