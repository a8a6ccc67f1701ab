"""What runs in the caller: the Python API, and its link to the supervisor."""
