"""The program that uses Fumehood: a job on each line of its input, an outcome on each line of its output.

It is a process of its own and keeps no record, so that its memory and descriptors are the library's.
"""

import json
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fumehood

Job = dict[str, Any]
OWN_BUDGET = 3
CALLS = ("own/{}/1", "shared/{}/1", "own/{}/2", "forbidden/{}/1", "own/{}/3", "shared/{}/2", "own/{}/4")


def printed(result: fumehood.Result, expected: str) -> bool:
    """A command may be cut short, but may not claim success with the wrong output."""
    if result.exit_code == 0 and result.stdout != expected:
        raise AssertionError(f"a command succeeded with {result.stdout!r} in place of {expected!r}")
    return result.exit_code == 0


def once(job: Job) -> bool:
    return printed(fumehood.run(["cat"], input=job["word"]), job["word"])


def files(job: Job) -> bool:
    with fumehood.Sandbox() as box:
        box.write_file("in", job["word"])
        return (
            printed(box.run("cp in out; cat out"), job["word"])
            and box.read_file("out") == job["word"].encode()
        )


def daemon(job: Job) -> bool:
    with fumehood.Sandbox() as box:
        return printed(box.run(f"setsid sleep 1000 & printf {job['word']}"), job["word"])


def timeout(job: Job) -> bool:
    return fumehood.run("sleep 1000 & sleep 1000", timeout=0.2).status == "timeout"


def terminal(job: Job) -> bool:
    with fumehood.Sandbox() as box:
        process = box.start(["printf", job["word"]], terminal=(24, 80))
        try:
            return printed(process.wait(), job["word"])
        finally:
            if process.stdin:
                process.stdin.close()


def calls(job: Job, *options: str) -> bool:
    """One call more than its own budget holds, two on the shared one, and one that no rule allows."""
    service = {"protocol": "http", "url": job["url"], "secret": {"env": "SOAK_SECRET"}}
    get = {"action": "http:GET"}
    policy = {
        "network": {"mode": "proxy", "ca_file": job["ca_file"], "resolve": {"api.test": "127.0.0.1"}},
        "services": {"api": service | {"headers": {"Authorization": "Bearer {secret}"}}},
        "rules": [get | {"name": n, "effect": "allow", "resource": f"api/{n}/**"} for n in ("own", "shared")],
        "budgets": [
            get | {"name": "own", "resource": "api/own/**", "max": OWN_BUDGET},
            get | {"resource": "api/shared/**", "scope": "shared"} | job["shared"],
        ],
    }
    with fumehood.Sandbox(fumehood.Policy.from_dict(policy)) as box:
        urls = [f"{job['url']}/{call.format(box.id)}" for call in CALLS]
        return box.run(["curl", "-s", *options, *urls]).stdout.count("served own\n") == OWN_BUDGET


def http1(job: Job) -> bool:
    return calls(job, "--http1.1")


def http2(job: Job) -> bool:
    return calls(job, "--parallel")


PLAIN = {work.__name__: work for work in (once, files, daemon, timeout, terminal)}
GATEWAY = {work.__name__: work for work in (http1, http2)}


def main() -> None:
    writing = threading.Lock()

    def do(job: Job) -> None:
        detail = ""
        try:
            outcome = "worked" if (PLAIN | GATEWAY)[job["kind"]](job) else "cut short"
        except fumehood.FumehoodError as error:
            outcome, detail = "refused", f"{type(error).__name__}: {error.message}"
        except Exception:
            outcome, detail = "wrong", traceback.format_exc()
        with writing:
            print(json.dumps([job["word"], outcome, detail]), flush=True)

    with ThreadPoolExecutor(int(sys.argv[1])) as threads:
        for line in sys.stdin:
            threads.submit(do, json.loads(line))


if __name__ == "__main__":
    main()
