"""A disk's growth is a sandbox's doing only if its processes wrote that much, or may have."""

import os
import signal
import subprocess
import time

from fumehood.supervisor.polling import authorship, processes

MIB = 1 << 20


def is_charged(script, size, looks=5000):
    """Whether that much is put down to the script, while the disk grows by 1 MiB at every look."""
    with subprocess.Popen(["sh", "-c", f"({script}); :"], start_new_session=True) as init:
        try:
            started, found = processes.describe(init.pid).started, authorship.Authorship(is_in_memory=False)
            for _ in range(looks):
                found.update(processes.ProcessTree(init.pid, started), MIB, lambda: MIB)
                if found.written >= size:
                    return True
                time.sleep(0.002)
            return False
        finally:
            os.killpg(init.pid, signal.SIGKILL)


def test_a_stream_of_short_processes_is_not_charged_for_what_others_write(monkeypatch):
    monkeypatch.setattr(authorship, "REAP_SECONDS", 60)
    assert not is_charged("for _ in 1 2 3; do while :; do /bin/true; done & done; wait", 2 * MIB, looks=100)


def test_what_they_write_themselves_is_charged():
    assert is_charged("while :; do head -c 1M /dev/zero >/dev/null; done", 16 * MIB)


def test_the_worst_is_assumed_of_a_child_that_nobody_waits_for(monkeypatch):
    monkeypatch.setattr(authorship, "REAP_SECONDS", 0.02)
    assert is_charged("sleep 0.03 & exec sleep 60", MIB)
