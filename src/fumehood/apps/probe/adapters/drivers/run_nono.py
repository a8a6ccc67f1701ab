"""run_nono.py JOB TOLD"""

import contextlib
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def own_tasks() -> int:
    """RLIMIT_NPROC counts all of a user's threads, so the limit is set that much higher."""
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            count += len(os.listdir(process / "task")) if process.stat().st_uid == os.getuid() else 0
    return count


def start_proxy(nono: Any, request: dict[str, Any], secret: str) -> Any:
    routes = []
    if service := request["service"]:
        allowed = [(rule["method"], rule["path"]) for rule in service["rules"]]
        routes.append(
            nono.RouteConfig(
                prefix="service",
                upstream=service["url"],
                credential_key=f"env://{secret}",
                env_var=secret,
                endpoint_rules=allowed or [("NONE", "/")],  # an empty list allows everything
            )
        )
    return nono.start_proxy(nono.ProxyConfig(allowed_hosts=request["allow"], routes=routes))


def main(job_file: str, told_file: str) -> int:
    nono, job = import_module("nono_py"), json.loads(Path(job_file).read_bytes())
    request, settings = job["request"], job["settings"]
    grants, env, proxy = nono.CapabilitySet(), list(settings["env"].items()), None
    for paths, mode in (
        (settings["read"], nono.AccessMode.READ),
        (settings["write"], nono.AccessMode.READ_WRITE),
    ):
        for path in paths:
            (grants.allow_path if os.path.isdir(path) else grants.allow_file)(path, mode)
    if request["network"] == "proxy":
        proxy = start_proxy(nono, request, job["secret"])
        grants.proxy_only(proxy)
        # The probe's servers are on loopback, which clients would otherwise try to reach directly.
        env = [pair for pair in proxy.sandbox_env(extra_env=env) if pair[0].upper() != "NO_PROXY"]
        if request["service"]:  # nono's users call a route on its proxy, in place of the service's own URL
            route = dict(env)["SERVICE_BASE_URL"]
            request["argv"] = [word.replace(request["service"]["url"], route) for word in request["argv"]]
            env += [("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")]
    elif request["network"] == "disabled":
        grants.block_network()
    result = nono.sandboxed_exec(
        grants,
        request["argv"],
        cwd=request["workspace"],
        env=env,
        timeout_secs=request["timeout"],
        max_processes=request["processes"] and request["processes"] + own_tasks(),
        enforcement_mode="seccomp",
    )
    events = proxy.drain_audit_events() if proxy else []
    told = {
        "audit": "\n".join(map(json.dumps, events)),
        "denials": "\n".join(json.dumps(event) for event in events if event["decision"] == "deny"),
        "capabilities": f"{nono.support_info().details}\n{grants.summary()}",
    }
    Path(told_file).write_text(json.dumps(told))
    sys.stdout.buffer.write(result.stdout)
    sys.stderr.buffer.write(result.stderr)
    return int(result.exit_code if result.exit_code >= 0 else 128 - result.exit_code)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
