"""The life of a sandbox: plan, start, stdio, watch, stop."""
