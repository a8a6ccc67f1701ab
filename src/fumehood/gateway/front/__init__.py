"""The front: a confined process for each sandbox, which parses what the workload sends and holds no secret."""
