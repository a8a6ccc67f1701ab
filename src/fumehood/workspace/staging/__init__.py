"""A run's changes, kept apart from the host's files until they are applied."""

JOURNAL = "apply.json"  # in a stage's folder, while an apply is under way or after one was interrupted
RESTORED = "restored.json"
EARLIER = "earlier"  # in the stage of a run that continues others
