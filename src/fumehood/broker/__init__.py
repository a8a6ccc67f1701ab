"""What stands between a sandbox and the network. `front/` reads the workload's bytes; the rest dials out."""
