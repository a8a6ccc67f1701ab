"""An OpenAI Agents SDK agent whose shell is a sandbox on the current folder.

OPENAI_API_KEY=... python openai_agents_shell.py "Run the tests, and fix what fails"
"""

import asyncio
import sys

from agents import Agent, Runner, ShellTool

import fumehood
from fumehood.integrations.openai_agents import ShellExecutor


async def work(task, model=None):
    policy = fumehood.Policy.from_dict({"filesystem": {"hide": [".env"]}, "limits": {"timeout": "2m"}})
    async with fumehood.AsyncSandbox(policy, workspace=".") as box:
        agent = Agent(
            name="Programmer",
            instructions="Use the shell. Each command starts in the project's folder. There is no network.",
            model=model,
            tools=[ShellTool(executor=ShellExecutor(box))],
        )
        return (await Runner.run(agent, task)).final_output


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(asyncio.run(work(sys.argv[1])))
