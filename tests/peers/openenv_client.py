"""Plays episodes with OpenEnv's own clients, and with the first generation of MCP's, which it brings."""

import asyncio
import json
import sys

from mcp import ClientSession
from mcp.client.streamable_http import streamablehttp_client
from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient


async def generic(url, episodes):
    """Each episode is the arguments of its reset, and then its actions."""
    played = []
    async with GenericEnvClient(base_url=url) as client:
        for reset, *actions in episodes:
            played.append(steps := [])
            try:
                steps.append(vars(await client.reset(**reset)))
                for action in actions:
                    steps.append(vars(await client.step(action)))
            except RuntimeError as error:
                steps.append({"error": str(error)})
        return {"episodes": played, "state": await client.state()}


async def tools(url, calls):
    async with MCPToolClient(base_url=url) as client:
        prompt = (await client.reset(index=0)).observation.prompt
        names = [tool.name for tool in await client.list_tools()]
        results = []
        for name, arguments in calls:
            try:
                results.append(await client.call_tool(name, **arguments))
            except RuntimeError as error:
                results.append({"error": str(error)})
        return {"prompt": prompt, "tools": names, "results": results}


async def mcp(url, calls):
    async with streamablehttp_client(url) as (reading, writing, _), ClientSession(reading, writing) as client:
        await client.initialize()
        return [(await client.call_tool(*call)).model_dump(by_alias=True) for call in calls]


how, url = sys.argv[1:]
print(json.dumps(asyncio.run(globals()[how](url, json.load(sys.stdin)))))
