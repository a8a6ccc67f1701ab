"""Inspected HTTPS requests that each get a credential.

wrk fetches 1 KiB from nginx over 16 kept-alive connections, and the figure is the inverse of its rate. Both
contenders end TLS and verify nginx, which answers 401 without the credential. Any error fails the round.
"""

import re
import subprocess
from contextlib import ExitStack
from functools import cache

import fumehood
from bench.harness import Comparison
from bench.results import ROOT
from bench.servers import TOKEN, free_port, listening, upstream

WRK = ["wrk", "--threads", "1", "--connections", "16", "--duration", "3s"]
ADDON = f"def requestheaders(flow):\n    flow.request.headers['Authorization'] = 'Bearer {TOKEN}'\n"


def microseconds_each(result):
    """The upstream answers 401 without the credential, and wrk would report that."""
    rate = re.search(r"Requests/sec:\s+([\d.]+)", result.stdout)
    if not rate or not float(rate[1]) or re.search("Non-2xx|Socket errors", result.stdout):
        raise RuntimeError(f"requests failed: {(result.stdout + result.stderr)[-300:]!r}")
    return 1e6 / float(rate[1])


def comparisons(folder):
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        @cache
        def box():
            return stack.enter_context(fumehood.Sandbox(fumehood.Policy.from_dict(server().service_policy)))

        @cache
        def mitmproxy():
            port, addon = free_port(), folder / "addon.py"
            addon.write_text(ADDON)
            argv = [ROOT / ".peers/mitmproxy/bin/mitmdump", "-q", "-s", addon]
            argv += ["--mode", f"reverse:{server().url}@127.0.0.1:{port}"]
            argv += ["--set", f"confdir={folder}/mitmproxy"]
            argv += ["--set", f"ssl_verify_upstream_trusted_ca={server().ca_file}"]
            stack.enter_context(listening(argv, port))
            return f"https://localhost:{port}"

        contenders = {
            "fumehood": lambda: microseconds_each(box().run([*WRK, f"{server().url}/private/small"])),
            "mitmproxy": lambda: microseconds_each(
                subprocess.run([*WRK, f"{mitmproxy()}/private/small"], capture_output=True, text=True)
            ),
        }
        title = "An HTTPS request with a credential"
        yield Comparison(title, contenders, {"mitmproxy": 1 / 8}, rounds=5, unit="µs")
