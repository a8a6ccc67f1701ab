"""The front: a confined process for each sandbox. It parses the workload's bytes, and holds no secret."""
