"""Protects the files in a project that tell an MCP client what to start."""

import os

from fumehood.policy import Policy
from fumehood.workspace.sensitive.client_settings import CLIENT_SETTINGS


def protect_clients(policy: Policy, workspace: str) -> Policy:
    """The policy with the settings protected. New ones wait for `apply`, as in any run."""
    mode = policy.filesystem.mode or "workspace-write"
    tops = (os.path.abspath(workspace), os.path.realpath(workspace))
    # By spelling: a symlink that an earlier run left must not lift the default.
    opened = {os.path.normpath(os.path.join(tops[0], entry)) for entry in policy.filesystem.write}
    protect = []
    for name, files in CLIENT_SETTINGS.items():
        if any(f"{top}/{name}" in opened for top in tops):
            continue
        paths = [name, *(f"{name}/{file}" for file in files)]
        if found := [path for path in paths if os.path.lexists(f"{tops[1]}/{path}")]:
            protect += [f"./{path}" for path in found]
        elif mode == "staged":  # `apply` refuses it
            protect.append(f"./{name}")
    return policy.merged({"filesystem": {"protect": protect}})
