"""The command line's shortcut to a supervisor."""

import subprocess
import sys

import pytest

REFUSED = """
import errno, os, sys
def refuse(*arguments, **options):
    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
setattr(os, sys.argv.pop(1), refuse)
from fumehood.__main__ import main
main()
"""


@pytest.mark.parametrize(("call", "said"), [("fork", "ran"), ("posix_spawn", "cannot start the supervisor")])
def test_a_host_that_is_out_of_processes_causes_no_traceback(workspace, call, said):
    argv = [sys.executable, "-c", REFUSED, call, "run", "--", "echo", "ran"]
    done = subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_ctrl_c_while_loading_causes_no_traceback(workspace):
    script = REFUSED.replace("OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))", "KeyboardInterrupt")
    argv = [sys.executable, "-c", script, "fork", "run", "--", "echo", "ran"]
    done = subprocess.run(argv, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")
