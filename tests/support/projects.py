"""Real projects for the tests of undo, and pictures of them to compare."""

import os
import stat
import subprocess

AUTHOR = {"NAME": "Test", "EMAIL": "test@example.test"}
GIT_ENV = {f"GIT_{role}_{part}": value for role in ("AUTHOR", "COMMITTER") for part, value in AUTHOR.items()}


def shell(folder, script):
    """On the host."""
    env = {**os.environ, **GIT_ENV, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def picture(folder, without=()):
    """Each path's type, mode and content."""
    found = {}
    for above, folders, files in os.walk(folder):
        for name in (*folders, *files):
            path = os.path.join(above, name)
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            if name not in without:
                found[os.path.relpath(path, folder)] = (oct(mode), content)
        folders[:] = [name for name in folders if name not in without]
    return found


def history(folder):
    """All that git knows of the worktree, once it has found the repository whole."""
    return shell(
        folder,
        "git fsck --no-dangling --no-progress; git for-each-ref; git rev-parse --symbolic-full-name HEAD;"
        "git log --all --format=%H; git ls-files -s; git stash list; git --no-optional-locks status -s",
    )
