"""File access that is safe in a tree that a workload has written."""

TICK_NS = 20_000_000  # file times are coarse: a second change within one kernel tick would not show
