"""Side-by-side benchmarks. docs/performance.md gives the method."""
