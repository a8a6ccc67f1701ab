"""The files in a project that tell an MCP client what to start, outside any sandbox."""

# Folders count whole, since they hold hooks too. The files in them are named in case one is a symlink.
CLIENT_SETTINGS = {
    ".mcp.json": (),
    ".claude": ("settings.json", "settings.local.json"),
    ".codex": ("config.toml",),
    ".cursor": ("mcp.json", "hooks.json"),
}
