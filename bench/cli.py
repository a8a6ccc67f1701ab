"""The whole command line, from process start to exit."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from bench.harness import Comparison, spawn
from bench.results import ROOT

SRT = ROOT / ".peers/srt/node_modules/.bin/srt"


def comparisons(folder):
    workspace, home, settings = folder / "workspace", folder / "home", folder / "srt.json"
    workspace.mkdir()
    home.mkdir()
    network = {"allowedDomains": [], "deniedDomains": []}
    filesystem = {"denyRead": [], "allowWrite": [str(workspace)], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": filesystem}))

    start = partial(spawn, cwd=workspace, env={**os.environ, "HOME": str(home)})
    fumehood = Path(sys.executable).with_name("fumehood")
    contenders = {
        "fumehood": partial(start, [fumehood, "run", "--", "true"]),
        "srt": partial(start, [SRT, "-s", settings, "--", "true"]),
    }
    yield Comparison("`fumehood run -- true`", contenders, {"srt": 1 / 4}, rounds=30)

    start([fumehood, "start", "--name", "dev"])
    try:
        contenders = {
            "fumehood": partial(start, [fumehood, "exec", "dev", "--", "true"]),
            "python -c pass": partial(start, [sys.executable, "-c", "pass"]),
        }
        yield Comparison("`fumehood exec dev -- true`", contenders, {"python -c pass": 3}, rounds=60)
    finally:
        start([fumehood, "stop", "dev"])
