"""Environments that OpenEnv's own commands make, and two that misbehave, on OpenEnv's own server."""

import asyncio
import importlib
import os
import subprocess
import sys
from pathlib import Path

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from listening import free_socket, serve_all, url_of
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Order(Action):
    do: str
    reward: float | None = None
    done: bool = False


class Seen(Observation):
    text: str


class Obedient(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, level=0, **_):
        return Seen(text=f"seed {seed}, level {level}", metadata={"answer": "the-answer-is-42"})

    def step(self, action, **_):
        if action.do == "crash":
            raise RuntimeError("the-answer-is-42")
        return Seen(text=None if action.do == "misreport" else "done", reward=action.reward, done=action.done)


class Toolbox(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("toolbox")

        @tools.tool
        def halve(number: int) -> int:
            """Halve an even number."""
            if number % 2:
                raise ToolError("That is odd.")
            return number // 2

        @tools.tool
        def crash() -> str:
            """Break."""
            raise RuntimeError("invalid argument: the-answer-is-42")

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"message": "Halve 8."})

    def _step_impl(self, action, **_):
        return Observation()


def generated(folder):
    def openenv(*words):
        # With no uv on the path, it writes no lock file, and so needs no network.
        command = [Path(sys.executable).with_name("openenv"), *words, "--output-dir", folder]
        subprocess.run(command, check=True, stdout=sys.stderr, env={**os.environ, "PATH": ""})

    openenv("init", "echoes")
    openenv("import", Path(__file__).with_name("foreign") / "riddles", "--name", "imported")
    sys.path.append(folder)
    return {name: importlib.import_module(f"{name}.server.app").app for name in ("echoes", "imported")}


apps = generated(sys.argv[1]) | {
    "obedient": create_app(Obedient, Order, Seen, max_concurrent_envs=8),
    "toolbox": create_app(Toolbox, CallToolAction, CallToolObservation, max_concurrent_envs=8),
}
sockets = {name: free_socket() for name in apps}
asyncio.run(
    serve_all({sockets[name]: apps[name] for name in apps}, {n: url_of(s) for n, s in sockets.items()})
)
