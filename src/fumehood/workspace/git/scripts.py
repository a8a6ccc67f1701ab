"""Files of a git folder that git runs: hooks, and the list of a rebase's steps. No I/O."""

import re

# What git-lfs installs by itself in any repository that it touches.
LFS_HOOK = (
    rb"#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| \{ (echo >&2|printf >&2 \"\\n%s\\n\\n\") "
    rb"\"(\\n|[\w '.,/()-])*\"; exit 2; \}\ngit lfs (pre-push|post-checkout|post-commit|post-merge) \"\$@\"\n"
)
RUNS_A_COMMAND = rb"(?m)^[^\S\n]*(x|exec)\s"


def is_lfs_hook(content: bytes) -> bool:
    return re.fullmatch(LFS_HOOK, content) is not None


def without_commands(todo: bytes) -> bytes:
    return re.sub(RUNS_A_COMMAND, b"# ", todo)
