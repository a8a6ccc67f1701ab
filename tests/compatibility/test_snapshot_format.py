"""A snapshot in version 1 of the format, which draws on two packs."""

import json
import subprocess
from pathlib import Path

import pytest

import fumehood

SAMPLE = Path(__file__).parent / "samples/snapshot-1.tar.gz"


def test_frozen_snapshot_still_starts_and_a_newer_one_is_refused(fumehood_home):
    subprocess.run(["tar", "-xf", SAMPLE, "--no-same-owner", "-C", fumehood_home], check=True)
    (snapshot,) = fumehood.Store().snapshots()
    assert snapshot.kept
    result = fumehood.run(
        "cat link later ~/file; stat -c '%a %h %Y' hard; stat -c '%s %b' sparse", snapshot=snapshot
    )
    assert result.stdout == "first\nsecond\nhome\n640 2 1000000000\n1073741824 0\n"
    record = fumehood_home / "snapshots" / snapshot.id / "record.json"
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(fumehood.SetupError, match="newer Fumehood"):
        fumehood.Sandbox(snapshot=snapshot)
