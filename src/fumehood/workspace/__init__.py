"""Staged changes: kept apart from the host's files until they are applied."""
