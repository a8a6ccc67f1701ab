"""Git's formats, and its read-only commands."""

MAX_CONFIG = 1024 * 1024  # bytes of a config file; 1,000 submodules take a tenth of it
