"""How to tell a folder that a tool fills, and can fill again."""

MARKS = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")  # names in such a folder
CACHES = {"__pycache__", ".cache", ".gradle", ".mypy_cache", ".parcel-cache", ".pytest_cache", ".ruff_cache"}
DEPENDENCIES = {"node_modules", "bower_components", ".pnpm-store", "site-packages", ".venv", ".nox", ".tox"}
