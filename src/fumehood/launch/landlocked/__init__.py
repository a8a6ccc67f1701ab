"""The launch for `isolation = "landlock"`: no namespace of any kind.

    launcher ── keeper ── init ── commands

Keeper and init are both subreapers, so whatever a command starts stays their descendant, and each cleans up
if the other is killed. The PIDs and /proc are the host's: nothing here may signal a process but a child.
"""

MINIMUM_ABI = 3  # before it, any file that the user owns can be truncated
SCOPED_ABI = 6  # from it on, Landlock keeps signals inside
