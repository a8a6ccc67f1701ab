"""MCP servers behind the gateway."""

from fumehood.gateway.mcp.service import McpService

SERVICE = McpService
