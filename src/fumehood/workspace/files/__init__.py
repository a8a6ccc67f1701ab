"""File access that is safe in a tree that a workload has written."""
