"""An Inspect AI task that gives each sample a sandbox of its own.

inspect eval inspect_task.py --model PROVIDER/MODEL
"""

from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def add_up():
    question = "What is the sum of the numbers in numbers.txt?"
    return Task(
        dataset=[
            Sample(question, target="42", files={"numbers.txt": "40\n2\n"}),
            Sample(question, target="1001", files={"numbers.txt": "1\n1000\n"}),
        ],
        solver=[use_tools(bash(timeout=30)), generate()],
        scorer=includes(),
        sandbox=("fumehood", str(Path(__file__).with_name("policy.toml"))),
    )
