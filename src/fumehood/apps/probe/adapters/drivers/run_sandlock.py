"""run_sandlock.py JOB TOLD"""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path


def main(job_file: str, told_file: str) -> int:
    sandlock, job = import_module("sandlock"), json.loads(Path(job_file).read_bytes())
    sandbox = sandlock.Sandbox(**job["settings"])
    process = sandbox.popen(job["request"]["argv"])
    signal.signal(signal.SIGTERM, lambda *_: process.kill())
    with ThreadPoolExecutor() as pool:  # a signal's handler cannot run in a thread that waits in C
        result = pool.submit(process.wait, job["request"]["timeout"]).result()
    protections = [protection.name for protection in sandlock.Protection]
    declared = {"landlock_abi": sandlock.landlock_abi_version(), "protections": protections}
    told = {"cause": result.reason.name.lower(), "capabilities": json.dumps(declared)}
    Path(told_file).write_text(json.dumps(told))
    return int(
        result.exit_code if result.exit_code >= 0 else 128 + (result.signal if result.signal > 0 else 9)
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
