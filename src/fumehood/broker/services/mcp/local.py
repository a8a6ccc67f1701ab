"""A local MCP server: decided as a remote one is, and then reached over standard input and output."""

from typing import Any, cast

import msgspec

from fumehood.broker.exchange import Outgoing
from fumehood.broker.gateway import Gateway
from fumehood.broker.pool import Pool
from fumehood.broker.services.http import Call
from fumehood.broker.services.mcp.child import Place
from fumehood.broker.services.mcp.service import McpCall, McpService
from fumehood.broker.services.mcp.sessions import Sessions
from fumehood.ipc.gateway import control
from fumehood.ipc.gateway.messages import Inspect
from fumehood.policy.services import Service
from fumehood.protocols import http, mcp
from fumehood.protocols.mcp_stdio import Outline


class LocalService(McpService):
    sessions: Sessions

    @classmethod
    def credential(cls, name: str, service: Service, gateway: Gateway) -> Any:
        credential = super().credential(name, service, gateway)
        url = f"http://{service.endpoint.host}{service.endpoint.path}"
        credential.exposed = dict.fromkeys(service.expose, url)
        return credential

    async def start(self, sandbox: str) -> None:
        self.place = Place(self.gateway.supervisor, self.routes[0].name, sandbox)
        self.sessions = Sessions(self.routes[0].name, self.place, self.routes[0].credential)
        self.pool = cast(Pool, self.sessions)
        await self.sessions.start()

    def on_server_event(self, event: control.ServerOutput | control.ServerExit) -> None:
        self.place.on_event(event)

    async def read_message(self, call: McpCall) -> mcp.Message:
        message = await super().read_message(call)
        if call.request.method == "POST":
            found = await self.ask_front(call, Inspect(reader="mcp_stdio"))
            for why in found.unreadable.values():
                raise http.malformed(f"the message cannot go to a local server: {why[:200]}")
            call.outline = msgspec.convert(found.attributes, Outline)
        return message

    async def forward(self, call: Call, request: Outgoing) -> None:
        assert isinstance(call, McpCall)
        request.outline = call.outline
        await super().forward(call, request)
