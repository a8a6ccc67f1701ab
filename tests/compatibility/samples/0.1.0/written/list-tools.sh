post() { curl -sS -H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream' "$NOTES_URL" "$@"; }
session=$(post -i -d '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"sh","version":"1"}}}' | grep -i '^mcp-session-id' | tr -d '\r')
post -H "$session" -H 'MCP-Protocol-Version: 2025-11-25' -d '{"jsonrpc":"2.0","id":2,"method":"tools/list"}'
