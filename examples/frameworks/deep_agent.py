"""A Deep Agent whose shell and file tools run in a sandbox.

    python deep_agent.py PROVIDER:MODEL "Write a script that prints 6 * 7, and run it"

The model is called from this process, so its key never enters the sandbox.
"""

import sys
from pathlib import Path

from deepagents import create_deep_agent

from fumehood.integrations.deepagents import FumehoodBackend


def solve(model, task):
    with FumehoodBackend(Path(__file__).with_name("policy.toml")) as backend:
        prompt = f"Keep your files in {backend.sandbox.workspace}."
        agent = create_deep_agent(model, backend=backend, system_prompt=prompt)
        return agent.invoke({"messages": [{"role": "user", "content": task}]})["messages"]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for message in solve(*sys.argv[1:]):
        message.pretty_print()
