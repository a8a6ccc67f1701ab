"""The fork server and the init of each sandbox. Standard library only."""

HOSTNAME = "fumehood"
ID_FOR_ROOT = 1000  # a root caller's user and group inside; anyone else keeps their own
STATUS_FOLDER, STATUS_NAME = "/etc/fumehood/status", "sandbox.txt"  # see supervisor/status.py
