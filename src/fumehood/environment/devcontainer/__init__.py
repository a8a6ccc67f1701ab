"""Reads a devcontainer.json. It lies in the workspace, so it is as untrusted as a workload."""
