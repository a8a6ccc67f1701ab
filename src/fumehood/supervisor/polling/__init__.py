"""The limits that no kernel facility holds for an ordinary user: memory without a cgroup, and disk space."""
