"""Turns a policy and the host's files into a plan. `planner.make_plan` is the entry point."""
