"""Launches a sandbox as the project's devcontainer.json describes it.

project    reads the file, and says what it would do
launching  consent, the root, and the start commands
creating   the create commands, which run once
traces     what they left in the workspace, by which a later launch knows that they are done
"""
