"""From a policy to a plan. `planner.make_plan` is the way in; the supervisor itself loads only `git`."""
