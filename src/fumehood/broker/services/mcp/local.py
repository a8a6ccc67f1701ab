"""A local MCP server: decided as a remote one is, and then reached over standard input and output."""

from typing import cast

import msgspec

from fumehood.broker.exchange import Outgoing
from fumehood.broker.pool import ConnectionPool
from fumehood.broker.secrets import Credential
from fumehood.broker.services.mcp.child import ServerSandbox
from fumehood.broker.services.mcp.service import McpCall, McpService
from fumehood.broker.services.mcp.sessions import Sessions
from fumehood.ipc.gateway import control
from fumehood.ipc.gateway.messages import Inspect
from fumehood.policy.services import Service
from fumehood.protocols import http, mcp
from fumehood.protocols.mcp_stdio import Outline


class LocalService(McpService):
    sessions: Sessions

    def add(self, name: str, service: Service, credential: Credential) -> None:
        super().add(name, service, credential)
        url = f"http://{service.endpoint.host}{service.endpoint.path}"
        credential.exposed = dict.fromkeys(service.expose, url)  # in place of a stand-in

    async def start(self, sandbox: str) -> None:
        self.place = ServerSandbox(self.gateway.supervisor, self.routes[0].name, sandbox)
        self.sessions = Sessions(self.routes[0].name, self.place, self.routes[0].credential)
        self.pool = cast(ConnectionPool, self.sessions)
        await self.sessions.start()

    def on_server_event(self, event: control.ServerOutput | control.ServerExit) -> None:
        self.place.on_event(event)

    async def read_message(self, call: McpCall, request: Outgoing) -> mcp.Message:
        message = await super().read_message(call, request)
        request.outline = Outline()  # a request with none is the gateway's own
        if request.method == "POST":
            found = await self.ask_front(call, Inspect(reader="mcp_stdio"))
            for why in found.unreadable.values():
                raise http.malformed(f"the message cannot go to a local server: {why[:200]}")
            request.outline = msgspec.convert(found.attributes, Outline)
        return message
