"""The official MCP client, to run in a sandbox: python3 - URL MODE STEPS. Prints what each step gave."""

import asyncio
import json
import sys

from mcp import Client, MCPError


async def step(client, verb, *args):
    if verb == "tools":
        found, cursor = {}, None
        while True:
            page = await client.list_tools(cursor=cursor)
            found |= {tool.name: tool.description for tool in page.tools}
            if not (cursor := page.next_cursor):
                return found
    if verb == "prompts":
        return [prompt.name for prompt in (await client.list_prompts()).prompts]
    if verb == "call":
        result = await client.call_tool(*args)
        return ("isError: " if result.is_error else "") + result.content[0].text
    await {"read": client.read_resource, "prompt": client.get_prompt}[verb](*args)
    return "done"


async def main(url, mode, steps):
    async with Client(url, mode=mode) as client:
        results = [client.protocol_version]
        for one in json.loads(steps):
            try:
                results.append(await step(client, *one))
            except MCPError as error:
                results.append(f"error: {error}")
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
