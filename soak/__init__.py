"""Many sandboxes under faults.

A separate process uses the Python API from 50 threads. One sandbox in five has a gateway, and calls the
soak's own server on a budget. About every 20 sandboxes one of the soak's own descendants is killed, or the
state folder's tmpfs is filled. After each round the faults pause, and checks.py looks for leaked processes,
descriptors, mounts, cgroups and memory, for a call with no logged decision, an overspent budget, a broken log
and a raw exception.

Not covered: staged workspaces, pools, approvals, protocols other than HTTP, a killed caller, a power cut.
"""
