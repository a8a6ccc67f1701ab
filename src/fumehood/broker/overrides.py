"""Looks for a method override in a body that is already being forwarded."""

from collections.abc import Sequence
from typing import Any

from fumehood.broker.held import Held
from fumehood.model import Action
from fumehood.policy.overrides import refuse_unless_alike
from fumehood.protocols.overrides import Search


class Watched(Held):
    """A body too large to be read before the decision. It is cut before the server has the field."""

    def __init__(self, held: Held, search: Search, actions: Sequence[Action]) -> None:
        super().__init__(held.gateway, held.stream, held.request)
        self.held, self.search, self.actions, self.invited = held, search, actions, held.invited

    async def receive(self) -> Any:
        item = await self.held.receive()
        if type(item) is bytes and self.search.feed(item):
            authority = self.gateway.authority
            refuse_unless_alike(authority.policy, authority.rules, self.actions)
        return item
