"""Adapters for agent frameworks. Each is a thin layer on the public API, and needs its own extra."""
