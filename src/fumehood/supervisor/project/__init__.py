"""The project's files during and after a run: private copies, and what waits for review."""
