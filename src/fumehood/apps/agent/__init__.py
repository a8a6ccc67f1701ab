"""`fumehood agent`: starts a coding agent from a profile, with its login kept outside."""
