"""Runs real programs outside a sandbox and inside one, and compares the results. See docs/parity.md."""
