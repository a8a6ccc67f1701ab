"""A conformance suite for any sandbox runtime. docs/probe.md describes it."""
