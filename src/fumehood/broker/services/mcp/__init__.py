"""MCP servers behind the gateway."""

from fumehood.broker.services.mcp.service import McpService

SERVICE = McpService
