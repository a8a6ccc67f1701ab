"""Many sandboxes under faults: see docs/endurance.md."""
