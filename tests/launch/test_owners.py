"""Changing a file's owner fails inside as it does for an ordinary user outside."""

import fumehood

SCRIPT = """
import errno, os
fd, folder = os.open("file", os.O_CREAT), os.open(".", os.O_RDONLY)
ways = [
    lambda *ids: os.chown("file", *ids),
    lambda *ids: os.lchown("file", *ids),
    lambda *ids: os.fchown(fd, *ids),
    lambda *ids: os.chown("file", *ids, dir_fd=folder),
]
for ids in [(os.getuid(), os.getgid()), (-1, os.getgid()), (-1, -1), (0, -1), (-1, 7), (7, os.getgid())]:
    answers = set()
    for way in ways:
        try:
            answers.add(way(*ids) or "ok")
        except OSError as error:
            answers.add(errno.errorcode[error.errno])
    print(*answers)
"""


def test_giving_a_file_away_is_not_permitted_and_keeping_it_works(workspace):
    result = fumehood.run(["python3", "-c", SCRIPT], workspace=workspace)
    assert result.stdout.splitlines() == ["ok"] * 3 + ["EPERM"] * 3, result.stderr
    assert (workspace / "file").stat().st_uid == workspace.stat().st_uid
