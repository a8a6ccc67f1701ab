"""`fumehood serve`: sandboxes over HTTP. The wire format is public; these modules are not."""
