"""Runs a group as an ordinary user, when the benchmarks were started by root.

That user may not be able to read the checkout or root's Python. So it gets a copy of this package, and of the
venv on the system's Python that scripts/peers makes.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.results import ROOT

VENV = ROOT / ".peers/ordinary"
AS_USER = 'source scripts/ordinary-user; scratch=$0; chown -hR "$uid:$uid" "$0"; run_in_scratch "$@"'


def measure_as_user(group: str, folder: Path) -> list[dict]:
    """`folder` moves into the user's own."""
    with tempfile.TemporaryDirectory(prefix="bench-") as home:
        shutil.copytree(VENV, f"{home}/venv", symlinks=True)
        shutil.copytree(ROOT / "bench", f"{home}/bench")
        folder.rename(f"{home}/{group}")
        variables = [f"FUMEHOOD_HOME={home}/state", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
        Path(home, "home").mkdir()
        command = [f"{home}/venv/bin/python", "-m", __name__, group]
        subprocess.run(["bash", "-ec", AS_USER, home, *variables, *command], cwd=ROOT, check=True)
        return json.loads(Path(home, "results.json").read_text())


if __name__ == "__main__":
    from bench.harness import measure_group

    Path("results.json").write_text(json.dumps(measure_group(sys.argv[1], Path(sys.argv[1]).resolve())))
