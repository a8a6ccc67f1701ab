"""Side-by-side benchmarks.

docs/performance.md gives the method. Each group has its own process and state folder. The first 5% of the
rounds warm up and are dropped. p99 is by nearest rank. Fumehood is installed from a wheel beside the peers,
whose versions scripts/peers pins. `make bench` fails when a target is unjudged, but not when one is missed.

To add a group, write NAME.py with a `comparisons(folder)` that yields `Comparison`s, and add the name to
`GROUPS` in results.py. It may have a `prepare(folder)`, and set `AS_ORDINARY_USER` for all that follows that.
"""
