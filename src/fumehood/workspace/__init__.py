"""The host's side of a workspace. Each package imports only from those listed after it.

project      private copies of the files that the host runs, and the review of changes to them
checkpoint   snapshots before and after a run, and undo
applying     diff and apply
staging      a run's changes, kept apart from the host's files
parser       the confined process in which the supervisor has git's files parsed
git          git's formats, and its read-only commands
sensitive    which files hold credentials, and which the host runs
files        file access that is safe in a tree that a workload has written
"""
