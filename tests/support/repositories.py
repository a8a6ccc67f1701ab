"""Real git on the host, and sandboxes with default settings around it."""

import subprocess

import fumehood
from fumehood import Policy, Store


def git(folder, *args):
    return subprocess.check_output(["git", *map(str, args)], cwd=folder, text=True).strip()


def shell(folder, script):
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def put(folder, files, mode=None):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if mode:
            (folder / name).chmod(mode)
    return folder


def commit(folder, files, message="More", mode=None):
    put(folder, files, mode)
    git(folder, "add", "-f", *files)
    git(folder, "commit", "-qm", message)


def files(**keys):
    return Policy.from_dict({"filesystem": keys})


def succeeds(command, folder, policy=None):
    result = fumehood.run(command, policy, folder)
    assert result.exit_code == 0, result.stderr
    return result


def waiting(sandbox_id):
    """The files that wait for `apply`."""
    if not Store().show(sandbox_id)["staged"]:
        return set()
    changes = Store().diff(sandbox_id)["changes"]
    return {row["path"] for row in changes if (row["new"] or row["old"])["kind"] != "dir"}


def approve(sandbox_id):
    """Applies them, and returns how many questions that took."""
    questions = []
    Store().apply(sandbox_id, on_ask=lambda request: questions.append(request) or True)
    return len(questions)
