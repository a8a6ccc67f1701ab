"""Shows staged changes, merges them with the host's, and applies them all or not at all."""
