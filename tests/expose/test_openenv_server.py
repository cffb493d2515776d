import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from gymwright import Environment, GymwrightError, Invalid, Limits, ToolOutput, load, tool
from gymwright.core.world import EpisodeRequest
from gymwright.expose import OpenEnvServer
from gymwright.testing import check_gym
from tests.core.test_conformance import Guessing
from tests.support import commands, lab
from tests.support.frameworks import play
from tests.support.lab import ANSWER, Exam, Lab


class Dense(Lab):
    dense_rewards = True


class Clashing(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return f"Token {self.secrets.get('token')}"

    @tool
    def finish(self) -> ToolOutput:
        """The environment's own."""
        return ToolOutput.of("Mine.", reward=0.5)


@asynccontextmanager
async def session(url, **options):
    async with aiohttp.ClientSession() as http, http.ws_connect(f"{url}/ws", **options) as socket:

        async def ask(kind, **data):
            await socket.send_json({"type": kind, "data": data})
            return (await socket.receive_json())["data"]

        ask.socket = socket
        yield ask


@pytest.mark.parametrize(
    "target", [Lab, Exam, Dense, Guessing(), "example:echo", "example:sealed", "example:math"]
)
async def test_loading_it_back_keeps_tasks_tools_and_outcomes(target):
    server = OpenEnvServer([Clashing, load(target)], author_key="k")
    with server.listen() as url:
        async with (
            load(target) as near,
            load(f"openenv:{url}", env_name=near.info.name, author_key="k") as far,
        ):
            assert await check_gym(far) == ["the_reference_earns_full_marks"]
            assert (await far.splits(), await far.tools()) == (await near.splits(), await near.tools())
            assert await far.tasks("train", 1, 4) == await near.tasks("train", 1, 4)
            scripts = [
                [],
                ["2", "3"],
                [ANSWER],
                [("pay", {"reward": 0.25})] * 2,
                [("crash", {})],
                [("finish", {})],
            ]
            if near.info.has_reference:
                async with near.open("train", 3, seed=1) as episode:
                    scripts.append(steps := [])
                    while (step := await episode.next_reference_step()) is not None:
                        steps.append(step if isinstance(step, str) else (step.name, step.input))
                        if not isinstance(step, str):
                            await episode.call(step.name, step.input)
            for script in scripts:
                here, there = [await play(gym, 3, script, seed=1) for gym in (near, far)]
                assert (there.outcome, there.tools, there.messages) == (
                    here.outcome,
                    here.tools,
                    here.messages,
                )
        await lab.until(lambda: not server.live_sessions)


async def test_a_whole_task_and_secrets_cross_and_errors_do_not():
    with OpenEnvServer([Lab, Clashing], api_key="key").listen() as url:
        async with load(f"openenv:{url}", api_key="key") as gym:
            async with gym.episode(EpisodeRequest({"id": "whole"})) as episode:
                assert episode.messages[0].text == "Task whole"
            assert (await play(gym, 0, [("crash", {})])).outcome.reason == "tool 'crash' raised RuntimeError"
            lab.SETUP_FAILURES.append(True)
            assert (await play(gym, 0, [])).outcome == Invalid("set-up raised RuntimeError")
        async with load(f"openenv:{url}", api_key="key", env_name="clashing") as gym:
            assert (await play(gym, 0, [], secrets={"token": "t"})).prompt == "Token t"
        with pytest.raises(GymwrightError, match="needs an API key"):
            async with load(f"openenv:{url}"):
                pass
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            async with session(url):
                pass


@pytest.mark.parametrize(("environment", "rewards"), [(Lab, [None, None, 2, None]), (Dense, [1, 2, 0, None])])
async def test_rewards_add_up_to_the_outcome(environment, rewards):
    with OpenEnvServer([environment]).listen() as url:
        async with session(url) as ask:
            await ask("reset")
            calls = [("pay", {"reward": 1}), ("pay", {"reward": 2}), ("finish", {}), ("finish", {})]
            assert [(await ask("step", tool_name=n, arguments=a))["reward"] for n, a in calls] == rewards


async def test_our_tools_never_hide_the_environments():
    with OpenEnvServer([Clashing]).listen() as url:
        async with session(url) as ask:
            await ask("reset")
            listing = await ask("step", type="list_tools")
            assert [tool["name"] for tool in listing["observation"]["tools"]] == ["finish", "finish_"]
            assert (await ask("step", tool_name="finish"))["observation"]["result"]["data"] == "Mine."
            assert (await ask("step", tool_name="finish_"))["reward"] == 0.5


async def test_bad_messages_are_answered_and_the_session_goes_on():
    with OpenEnvServer([Lab]).listen() as url:
        async with session(url) as ask:
            for text in ("{", "[" * 100_000, "[]", '{"type": "step", "data": 5}', '{"type": []}'):
                await ask.socket.send_str(text)
                assert (await ask.socket.receive_json())["type"] == "error"
            assert "send a reset first" in (await ask("step", tool_name="echo"))["message"]
            assert "indx: Extra inputs" in (await ask("reset", indx=1))["message"]
            assert "no environment 'x'" in (await ask("reset", env_name="x"))["message"]
            assert [(await ask("reset"))["observation"]["prompt"] for _ in "01"] == [
                "Task train-0",
                "Task train-1",
            ]
            assert "not text turns" in (await ask("step", type="say", message="hi"))["message"]
        await lab.until(lambda: lab.EVENTS.count("teardown") == 2)


async def test_limits_and_other_sites():
    server = OpenEnvServer([Lab], limits=Limits(max_sessions=1, idle_timeout=1))
    with server.listen() as url:
        async with session(url) as first, session(url) as second:
            assert (await second.socket.receive_json())["data"]["code"] == "CAPACITY_REACHED"
            await first("reset")
            await lab.until(lambda: "teardown" in lab.EVENTS and not server.live_sessions)
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            async with session(url, origin="http://example.org"):
                pass


async def test_a_server_that_dies_makes_the_episode_invalid():
    with commands.started("serve", "example:echo", "--protocol", "openenv", "--port", 0) as server:
        async with (
            load(f"openenv:{server.stdout.readline().split()[-1]}") as gym,
            gym.open("train", 0) as episode,
        ):
            server.kill()
            await asyncio.to_thread(server.wait)
            assert isinstance(await episode.finish(), Invalid)


async def test_a_number_too_long_to_read_leaves_the_session_open():
    with OpenEnvServer([Lab]).listen() as url:
        async with session(url) as ask:
            await ask.socket.send_str("1" * 5000)
            assert (await ask.socket.receive_json())["data"]["code"] == "INVALID_JSON"
            assert (await ask("state"))["step_count"] == 0


async def test_its_bare_url_says_how_to_write_the_target():
    with OpenEnvServer([Lab]).listen() as url, pytest.raises(GymwrightError, match=f"as openenv:{url}"):
        await load(url).connect()
