"""Plays scripts in a classic Verifiers environment's own `generate`, with the model behind an HTTP server.

It reads a list of cases, each with a `file`, its `arguments`, a row's `index` and a group of `scripts`, and
prints the sorted rewards of each group. Only a group of one may take several turns.
"""

import asyncio
import inspect
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import verifiers as vf
from openai import AsyncOpenAI

turns = []


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        parts = turns.pop(0) if turns else []
        calls = [
            {
                "id": f"call_{len(turns)}_{number}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": given if isinstance(given, str) else json.dumps(given),
                },
            }
            for number, (name, given) in enumerate(part for part in parts if isinstance(part, list))
        ]
        text = "".join(part for part in parts if isinstance(part, str))
        message = {
            "role": "assistant",
            "content": text or (None if calls else ""),
            "tool_calls": calls or None,
        }
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        body = {"id": "x", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


async def rewards(environment, case, url):
    turns[:] = [turn for script in case["scripts"] for turn in script]
    client = AsyncOpenAI(base_url=url, api_key="none")
    if hasattr(vf, "OpenAIChatCompletionsClient"):
        client = vf.OpenAIChatCompletionsClient(client)
    rows = environment.get_dataset().select([case["index"]] * len(case["scripts"]))
    is_async = inspect.iscoroutinefunction(environment.generate)
    results = await (environment.generate if is_async else environment.a_generate)(rows, client, "m")
    if not isinstance(results, dict):
        return sorted(results.reward)
    return sorted(
        [each["reward"] for each in results["outputs"]] if "outputs" in results else results["reward"]
    )


def main():
    server = HTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, loaded, found = f"http://127.0.0.1:{server.server_port}/v1", {}, []
    for case in json.load(sys.stdin):
        if (key := repr((case["file"], case["arguments"]))) not in loaded:
            loaded[key] = runpy.run_path(case["file"])["load_environment"](**case["arguments"])
        try:
            found.append(asyncio.run(rewards(loaded[key], case, url)))
        except Exception as error:
            found.append(type(error).__name__)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
