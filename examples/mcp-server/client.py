"""Uses `fumehood mcp` as a model would, through the official client: python client.py WORKSPACE"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

POLICY = Path(__file__).with_name("policy.toml")
CALLS = [
    ("write_file", {"path": "job.py", "content": "print(6 * 7)\n"}),
    ("run", {"command": "python3 job.py | tee answer"}),
    ("read_file", {"path": "answer"}),
    ("run", {"command": "getent hosts elsewhere.test"}),
]


async def main(workspace: str) -> None:
    server = StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", "fumehood", "mcp", "--policy", str(POLICY), "--workspace", workspace],
        env=dict(os.environ),  # for FUMEHOOD_HOME; the sandbox gets none of it
    )
    async with Client(server) as client:
        for tool, arguments in CALLS:
            result = await client.call_tool(tool, arguments)
            print(f"> {tool} {arguments}\n{result.content[0].text}\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
