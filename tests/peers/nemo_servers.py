"""Resources servers from NeMo Gym's wheel, each with NeMo's own agent, and a model that follows a script."""

import asyncio
import importlib
import json
import os
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request
from listening import free_socket, serve_all, url_of
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer
from nemo_gym.judge import JudgeError
from nemo_gym.server_utils import ServerClient
from omegaconf import OmegaConf
from responses_api_agents.gymnasium_agent.app import GymnasiumAgent
from responses_api_agents.simple_agent.app import SimpleAgent

REAL = {
    "example_session_state_mgmt": ("StatefulCounterResourcesServer", SimpleAgent),
    "mcqa": ("MCQAResourcesServer", SimpleAgent),
    "example_multi_turn_gymnasium": ("ExampleMultiTurnEnv", GymnasiumAgent),
}


class Faulty(SimpleResourcesServer):
    def setup_webserver(self):
        app = super().setup_webserver()

        @app.post("/work")
        async def work(request: Request):
            if (how := (await request.json())["how"]) == "refuse":
                raise HTTPException(400, "Not like that.")
            raise RuntimeError(f"the-answer-is-42 {how}")

        return app

    async def verify(self, body: BaseVerifyRequest):
        if (said := body.response.output[-1].content[0].text) == "judge":
            raise JudgeError("the-answer-is-42")
        return (
            {"reward": None}
            if said == "null"
            else BaseVerifyResponse(**body.model_dump(), reward=1 / len(said))
        )


model = FastAPI()


@model.post("/v1/responses")
async def respond(request: Request):
    body = await request.json()
    turn = sum(
        item.get("type") == "function_call" or item.get("role") == "assistant" for item in body["input"]
    )
    move = [*json.loads(body["metadata"]["script"]), ""][turn]
    if isinstance(move, str):
        text = {"type": "output_text", "text": move, "annotations": []}
        item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]}
    else:
        item = {
            "type": "function_call",
            "call_id": f"c{turn}",
            "name": move[0],
            "arguments": json.dumps(move[1]),
        }
    fixed = {"id": "r", "created_at": 0, "model": "scripted", "object": "response", "tool_choice": "auto"}
    return {**fixed, "output": [item], "parallel_tool_calls": False, "tools": []}


sockets = {name: free_socket() for name in ("model", "faulty", *REAL, *(f"{name}_agent" for name in REAL))}
addresses = {name: {"host": "127.0.0.1", "port": each.getsockname()[1]} for name, each in sockets.items()}
layout = {name: {"servers": {name: address}} for name, address in addresses.items()}
os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps(layout)
client = ServerClient(head_server_config=addresses["model"], global_config_dict=OmegaConf.create(layout))


def app_of(kind, name, **more):
    config = kind.model_fields["config"].annotation(name=name, entrypoint="", **addresses[name], **more)
    return kind(config=config, server_client=client).setup_webserver()


apps, told = (
    {"model": model, "faulty": app_of(Faulty, "faulty")},
    {"faulty": {"url": url_of(sockets["faulty"])}},
)
for name, (server, agent) in REAL.items():
    module = importlib.import_module(f"resources_servers.{name}.app")
    apps[name] = app_of(getattr(module, server), name)
    apps[f"{name}_agent"] = app_of(
        agent,
        f"{name}_agent",
        resources_server={"type": "resources_servers", "name": name},
        model_server={"type": "responses_api_models", "name": "model"},
    )
    data = Path(module.__file__).with_name("data")
    told[name] = {"url": url_of(sockets[name]), "agent": url_of(sockets[f"{name}_agent"]), "data": str(data)}
asyncio.run(serve_all({sockets[name]: app for name, app in apps.items()}, told))
