"""The image or snapshot that a fleet's sandboxes start from. It is built here, and sent to each node."""

import os
from collections.abc import Callable

from fumehood.api.starting import LaunchSpec
from fumehood.authority import families
from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.snapshots import records
from fumehood.errors import UnsupportedError
from fumehood.evidence.state import state_folder
from fumehood.fleet import pipes
from fumehood.policy import Policy
from fumehood.pool.origin import base_of, record_of


class Cargo:
    """Its layers stay until it is closed, for nodes that join later."""

    def __init__(self, spec: LaunchSpec) -> None:
        self.state, self.snapshot = state_folder(), record_of(spec)
        if self.snapshot:
            require_portable(self.snapshot, spec.policy)
            require_stated_workspace(self.snapshot, spec)
        self.base = None if self.snapshot else base_of(spec)
        self.layers = layers_of(self.base, self.snapshot)
        self.lease = layers.lease(self.state, self.layers) if self.layers else None

    def deliver(self, node: pipes.Peer, give_up: Callable[[], bool]) -> None:
        """Only the layers that the node lacks."""
        if not self.layers:
            return
        from fumehood.environment import shipping

        for layer_id in node.receive(node.send("missing", self.layers), list[str], give_up):
            if layer_id in self.layers:  # a node gets nothing else by asking for it
                with pipes.opened(node, give_up, "receive_layer", layer_id) as pipe:
                    shipping.send(self.state, layer_id, pipe.add)
                    pipe.finish(None)

    def close(self) -> None:
        if self.lease is not None:
            os.close(self.lease)
            self.lease = None


def layers_of(base: Base | None, snapshot: records.Record | None) -> tuple[str, ...]:
    return snapshot.layers if snapshot else base.layers if base else ()


def require_portable(snapshot: records.Record, policy: Policy) -> None:
    if budgets := families.counted(policy):
        raise UnsupportedError(
            f"budget {budgets[0].name!r} is shared by all that start from a snapshot, "
            "and each node would count it for itself",
            "use a Pool on one machine, or start from an image with set-up",
        )
    if snapshot.mode == "staged":
        raise UnsupportedError(
            f"snapshot {snapshot.id} holds staged changes to a folder of this machine",
            "take one in the ephemeral mode, or with no workspace",
        )


def require_stated_workspace(snapshot: records.Record, spec: LaunchSpec) -> None:
    """Or each node would grant whatever it has at the path of the snapshot's."""
    if spec.workspace is None and "ephemeral" not in (snapshot.mode, spec.policy.filesystem.mode):
        raise UnsupportedError(
            f"snapshot {snapshot.id} is of {snapshot.workspace!a}, a folder of this machine",
            "name the workspace that the nodes have, or use the mode ephemeral",
        )
