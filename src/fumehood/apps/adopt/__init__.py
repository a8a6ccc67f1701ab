"""Ways to a first policy: from another sandbox's settings, or from a watched run."""
