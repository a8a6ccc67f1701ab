"""Bytes to messages and actions, one module a protocol, with no I/O."""
