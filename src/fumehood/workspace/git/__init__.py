"""Git's formats, and its read-only commands."""
