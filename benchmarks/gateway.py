"""Measures the processor time that the gateway adds to a turn, late in a long conversation.

    python -m benchmarks.gateway

The client is another process. The policy tokenizes nothing: it adds made-up ids to its request's prefix.
"""

import argparse
import asyncio
import json
import statistics
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from gymwright import Message, TextBlock, ToolCallBlock
from gymwright.models import Reply, Request, Scripted, Tokens
from tests.support.gateway import open_gateway

CHARACTERS_PER_TOKEN = 4
REPLY_TOKENS, RESULT_TOKENS, OPENING_TOKENS, TOOLS = 100, 400, 8000, 20
MEASURED_TURNS = 40


def agent(url: str, key: str, turns: int) -> int:
    """Hold a conversation that only grows, and return the size of its last request."""
    source, size = Path(json.decoder.__file__).read_text(), RESULT_TOKENS * CHARACTERS_PER_TOKEN
    schema, about = {"type": "object", "properties": {"command": {"type": "string"}}}, source[:size]
    functions = [{"name": f"tool{n}", "description": about, "parameters": schema} for n in range(TOOLS)]
    api = url.rpartition("/")[2]
    tools = {
        "completions": [{"type": "function", "function": each} for each in functions],
        "responses": [{"type": "function", **each} for each in functions],
        "messages": [
            {"name": each["name"], "description": about, "input_schema": schema} for each in functions
        ],
    }[api]
    history: list[Any] = [{"role": "user", "content": "Work."}]
    for turn in range(turns):
        body = json.dumps({"input" if api == "responses" else "messages": history, "tools": tools}).encode()
        request = urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})
        reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
        name, output = f"call_{turn}", source[turn : turn + size]
        if api == "completions":
            history += [
                reply["choices"][0]["message"],
                {"role": "tool", "tool_call_id": name, "content": output},
            ]
        elif api == "responses":
            history += [*reply["output"], {"type": "function_call_output", "call_id": name, "output": output}]
        else:
            result = {"type": "tool_result", "tool_use_id": name, "content": output}
            history += [
                {"role": "assistant", "content": reply["content"]},
                {"role": "user", "content": [result]},
            ]
    return len(body)


async def measure(path: str, tokens: int) -> None:
    """Print the processor time from one call of the policy to the next, in the conversation's last turns."""
    spent, left = list[float](), 0.0

    def policy(request: Request) -> Reply:
        nonlocal left
        spent.append(time.thread_time() - left)
        earlier = request.prefix.ids if request.prefix else range(1000, 1000 + OPENING_TOKENS)
        ids = Tokens(
            [*earlier, *range(1000, 1000 + RESULT_TOKENS)], [*range(REPLY_TOKENS)], [-1.0] * REPLY_TOKENS
        )
        call = ToolCallBlock(
            id=f"call_{request.turn}", name="tool0", input={"command": f"ls {request.turn} " * 25}
        )
        reply = Reply(
            Message(role="assistant", blocks=[TextBlock(text="Let me see. " * 16), call]), tokens=ids
        )
        left = time.thread_time()
        return reply

    turns = (tokens - OPENING_TOKENS) // (REPLY_TOKENS + RESULT_TOKENS) + MEASURED_TURNS // 2
    async with open_gateway(Scripted(policy), max_turns=turns) as gateway:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            size = await asyncio.wrap_future(pool.submit(agent, gateway.url + path, gateway.key, turns))
    [segment], last = gateway.rollout.segments, spent[-MEASURED_TURNS:]
    mean, most = statistics.fmean(last) * 1000, max(last) * 1000
    print(f"{path}: {mean:.1f} ms a turn, at most {most:.1f}; {len(segment.ids):,} ids, {size:,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000, help="the history's length")
    for route in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        asyncio.run(measure(route, parser.parse_args().tokens))
