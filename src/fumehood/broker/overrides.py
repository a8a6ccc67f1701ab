"""Looks for a `_method` field in a POST's body while it is streamed to the server."""

from collections.abc import Sequence
from typing import Any

from fumehood.authority.overrides import refuse_unless_alike
from fumehood.broker.held import Held
from fumehood.model import Action
from fumehood.protocols.overrides import Search


class Watched(Held):
    """A body too large to be read before the decision. It is cut before the server has the field."""

    def __init__(self, held: Held, search: Search, actions: Sequence[Action]) -> None:
        super().__init__(held.gateway, held.stream, held.request)
        self.held, self.search, self.actions, self.invited = held, search, actions, held.invited

    async def receive(self) -> Any:
        item = await self.held.receive()
        if type(item) is bytes and self.search.feed(item):
            refuse_unless_alike(self.gateway.authority, self.actions)
        return item
