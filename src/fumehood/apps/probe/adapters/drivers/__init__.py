"""Scripts that run a job in a peer's own interpreter. They import nothing of Fumehood's."""
