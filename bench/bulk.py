"""A large download from an allowed host, passed through unread.

It is timed by curl's clock, so no sandbox's start is counted.
"""

import json
import os
import subprocess
from contextlib import ExitStack
from functools import cache

import fumehood
from bench.cli import SRT
from bench.harness import Comparison
from bench.servers import download, download_ms, upstream


def comparisons(folder):
    workspace, home, settings = folder / "workspace", folder / "home", folder / "srt.json"
    workspace.mkdir()
    home.mkdir()
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        def through_fumehood():
            network = {"allow": [f"localhost:{server().port}"], "ca_file": str(server().ca_file)}
            policy = fumehood.Policy.from_dict({"network": network})
            return download_ms(fumehood.run(download(f"{server().url}/open/large"), policy))

        def bare(*prefix):
            # An empty --noproxy, because srt exempts localhost from its proxy.
            curl = download(f"{server().url}/open/large", "--cacert", server().ca_file, "--noproxy", "")
            env = {**os.environ, "HOME": str(home)}
            return download_ms(
                subprocess.run([*prefix, *curl], cwd=workspace, env=env, capture_output=True, text=True)
            )

        def through_srt():
            network = {"allowedDomains": [f"localhost:{server().port}"], "deniedDomains": []}
            filesystem = {"denyRead": [], "allowWrite": [str(workspace)], "denyWrite": []}
            settings.write_text(json.dumps({"network": network, "filesystem": filesystem}))
            return bare(SRT, "-s", settings, "--")

        contenders = {"fumehood": through_fumehood, "srt": through_srt, "no sandbox": bare}
        yield Comparison("1 GiB of TLS, passed through", contenders, {"srt": 1}, rounds=3, unit="ms")
