"""The messages between Fumehood's processes, and the plan as data."""
