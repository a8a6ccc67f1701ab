"""Who holds a file that lost its mask. What cannot be looked at counts as held."""

import errno
import os

import pytest

from fumehood.supervisor.masks.activity import Activity


@pytest.mark.parametrize(("code", "handle"), [(0, ""), (errno.ENOENT, ""), (errno.EMFILE, "write")])
def test_only_a_process_that_has_ended_is_passed_over(tmp_path, monkeypatch, code, handle):
    (tmp_path / "2/fd").mkdir(parents=True)
    activity = Activity()
    activity.proc = os.open(tmp_path, os.O_RDONLY)
    real = os.open

    def failing(path, *arguments, **options):
        if code and str(path).startswith("2/"):
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", failing)
    assert activity.handle_to(tmp_path.stat()) == handle
    activity.close()
