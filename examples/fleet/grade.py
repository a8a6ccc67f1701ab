"""Grades untrusted solutions, each in a sandbox of its own.

python grade.py                 on this machine
python grade.py RAY_ADDRESS     across a Ray cluster
"""

import sys

import fumehood

SOLUTIONS = {
    "right": "def double(n): return 2 * n",
    "wrong": "def double(n): return n * n",
    "endless": "while True: pass",
}
CHECK = "\nassert double(21) == 42"


def grade(pool):
    jobs = [{"command": ["python3", "-"], "input": code + CHECK, "timeout": 3} for code in SOLUTIONS.values()]
    for name, result in zip(SOLUTIONS, pool.map(jobs, progress=True), strict=True):
        verdict = "failed" if result.exit_code else "passed"
        print(f"{name}: {verdict if result.status == 'exited' else result.status}")


if __name__ == "__main__":
    if sys.argv[1:]:
        import ray

        from fumehood.fleet import Fleet

        ray.init(address=sys.argv[1])
        sandboxes = Fleet(size=2)
    else:
        sandboxes = fumehood.Pool(size=2)
    with sandboxes:
        grade(sandboxes)
