"""For tests of staged changes."""

import os
import subprocess


def sh(script, cwd):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tree(top):
    return {
        path.relative_to(top): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in top.rglob("*")
    }


def rule(effect, resource):
    return [{"effect": effect, "action": ["file:write", "file:delete"], "resource": [resource]}]
