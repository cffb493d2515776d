"""A gateway on this machine's loopback, for clients that need no sandbox."""

import socket
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

from gymwright import load
from gymwright.harness.conversation import Conversation, HarnessSettings
from gymwright.harness.gateway import Gateway
from gymwright.harness.recorder import Recorder
from gymwright.sandbox.proxy import serve, stop_serving


@asynccontextmanager
async def open_gateway(policy, target="example:echo", **settings):
    async with load(target) as gym, gym.open("train", 0) as episode:
        await (recorder := Recorder(episode, {})).start()
        gateway = Gateway(recorder, Conversation(recorder, policy, HarnessSettings.of(settings)))
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{serve(listener, gateway.connections.accept)}"
        try:
            async with aclosing(gateway.connections):
                headers = {"Authorization": f"Bearer {gateway.key}"}
                yield SimpleNamespace(
                    url=url, key=gateway.key, headers=headers, rollout=recorder.rollout, itself=gateway
                )
        finally:
            stop_serving(listener)
