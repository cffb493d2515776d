"""Both directions against the real openreward SDK, ors-sdk and TRL's own spec, over real sockets."""

import asyncio
import base64
import json

import pytest
from aiohttp import web

from gymwright import GroupCandidate, GymwrightError, Invalid, Message, Server, TextBlock, load
from gymwright.ors.client import world
from gymwright.targets import load_all
from gymwright.testing import check_gym
from gymwright.trl import OpenRewardSpec
from tests.peers import trl_spec
from tests.support.lab import ANSWER, until
from tests.support.peers import SCRIPTS, long_texts, peer_server, run_peer
from tests.support.proxy import proxy_to


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("peers") / "events"


@pytest.fixture
def events(log):
    log.write_text("")
    return lambda: log.read_text().split()


@pytest.fixture(scope="module")
def sdk(log):
    with peer_server("openreward.environments", log) as url:
        yield url


@pytest.fixture(scope="module")
def ors_sdk(log):
    with peer_server("ors", log) as url:
        yield url


@pytest.fixture(params=["sdk", "ors_sdk"])
def theirs(request, events):
    return request.getfixturevalue(request.param)


@pytest.fixture
def our_server(monkeypatch, log):
    """The peers' environments, with only the import changed."""
    monkeypatch.setenv("PEER_LIBRARY", "gymwright")
    monkeypatch.setenv("PEER_EVENTS", str(log))
    return Server(load_all(SCRIPTS / "environments.py"), api_key=None)


# Their clients on our server


async def test_the_sdk_client_sees_on_our_server_what_it_sees_on_its_own(sdk, our_server, serve):
    on_ours, on_theirs = await asyncio.gather(
        *(run_peer("sdk_client.py", url, given=long_texts()) for url in (serve(our_server), sdk))
    )
    assert on_ours.pop("intact") == 100 > on_theirs.pop("intact")
    assert on_ours == on_theirs
    assert on_ours["scores"] == [1, 0.25] and on_ours["crash"][0] == "ToolFailed"
    assert our_server.live_sessions == 0


async def test_the_ors_sdk_client_on_our_server(our_server, serve):
    seen = await run_peer("ors_client.py", serve(our_server), given=long_texts())
    assert seen == {"prompt": "Second: say train 2 (token abc)", "intact": 100, "reward": 1}


async def test_trls_own_spec_on_our_server_and_ours_in_its_place(our_server, serve):
    url = serve(our_server)
    theirs = await run_peer(
        "trl_spec.py", url, variables=dict.fromkeys(["OPENREWARD_API_URL", "OPENREWARD_SESSION_URL"], url)
    )
    assert (theirs["rewards"], theirs["leaks"]) == ([1, 0], False)
    for choice in ("cap", "all, bare"):  # theirs looks only at task 0, which has no hint
        theirs[choice]["methods"] = sorted([*theirs[choice]["methods"], "hint"])
    assert trl_spec.use(OpenRewardSpec, url) == theirs
    assert our_server.live_sessions == 0


# Our client on their servers


async def test_conformance(theirs):
    async with load(theirs, env_name="first") as gym:
        assert await check_gym(gym) == ["the_reference_earns_full_marks"]


async def test_an_episode(theirs, events):
    async with (
        load(theirs, env_name="second") as gym,
        gym.open("train", 1, secrets={"token": "abc"}) as episode,
    ):
        assert episode.messages[0].text == "Second: say train 1 (token abc)"
        assert "hint" in [tool.name for tool in episode.tools]
        assert (await episode.call("echo", {"text": "train 1"})).finished
        assert (await episode.call("echo", {"text": "ors-sdk would run this"})).is_error
        assert (await episode.finish()).reward == 1
    assert events() == ["setup", "prompt", "echo", "teardown"]


async def test_long_results_arrive_intact(theirs):
    async with load(theirs, env_name="first") as gym, gym.open("train", 0) as episode:
        for text in long_texts():
            assert (await episode.call("echo", {"text": text})).text == text


async def test_their_crashes_are_invalid_and_hidden_from_the_model(theirs):
    async with load(theirs, env_name="first") as gym, gym.open("train", 0) as crashed:
        await crashed.call("slow")
        assert ANSWER not in repr(await crashed.call("crash"))
        async with gym.open("train", 13) as unstarted:
            assert [type(await episode.finish()) for episode in (crashed, unstarted)] == [Invalid, Invalid]


@pytest.mark.parametrize(
    ("fault", "graded"), [("cut stream", True), ("lose reply", False), ("bad gateway", False)]
)
async def test_a_dropped_call_is_resumed_or_invalid_but_never_run_twice(theirs, events, fault, graded):
    async with proxy_to(theirs) as proxy, load(proxy.url, env_name="first") as gym:
        proxy.faults["call"].append(fault)
        async with gym.open("train", 0) as episode:
            await episode.call("slow")
            assert getattr(await episode.finish(), "reward", None) == (0.5 if graded else None)
    assert events().count("slow") == 1


async def test_a_lost_create_reply_leaks_no_session(theirs, events):
    async with proxy_to(theirs) as proxy, load(proxy.url, env_name="first") as gym:
        proxy.faults["create"].append("lose reply")
        async with gym.open("train", 0) as episode:
            assert (await episode.finish()).reward == 0
    assert events().count("setup") == events().count("teardown") == 2


async def test_a_session_that_the_server_has_lost_is_invalid(theirs, monkeypatch):
    monkeypatch.setattr(world, "PING_INTERVAL", 0.02)
    async with (
        proxy_to(theirs) as proxy,
        load(proxy.url, env_name="first") as gym,
        gym.open("train", 0) as episode,
    ):
        await episode.call("slow")
        await until(lambda: proxy.routes().count("ping") > 3)
        sid = proxy.seen[-1].headers["x-session-id"]
        (await proxy.http.post(f"{theirs}/delete", headers={"X-Session-ID": sid})).close()
        assert isinstance(await episode.finish(), Invalid)


async def test_a_call_that_their_server_never_ends_is_invalid_after_the_timeout(theirs):
    async with load(theirs, env_name="first") as gym, gym.open("train", 0, timeout=2) as episode:
        await episode.call("cancelled")
        assert "took longer" in (await episode.finish()).reason


async def test_a_session_id_may_come_as_json(ors_sdk):
    async with proxy_to(ors_sdk) as proxy, load(proxy.url, env_name="first") as gym:
        proxy.canned["create_session"] = lambda: web.json_response({"sid": "as-in-the-spec"})
        async with gym.open("train", 0) as episode:
            assert (await episode.call("echo", {"text": "train 0"})).reward == 1


async def test_messages_terminal_tools_and_group_scores_on_the_sdk(sdk):
    async with load(sdk, env_name="essay") as gym, gym.open("train", 0) as episode:
        assert [turn.role for turn in episode.messages] == ["system", "user"]
        assert (await episode.finish("brief")).reward == 1
        candidate = GroupCandidate(messages=[Message(role="assistant", blocks=[TextBlock(text="ab")])])
        assert [score.reward for score in await episode.score_group([candidate])] == [0.5]


async def test_our_spec_fetches_only_the_tasks_it_needs(theirs):
    async with proxy_to(theirs) as proxy:
        for options, fetched in (
            ({"num_tasks": 3}, 3),
            ({"indices": [9, 2]}, 2),
            ({"include_metadata": False}, 0),
        ):
            proxy.seen.clear()
            spec = OpenRewardSpec(proxy.url, env_name="first", **options)
            await asyncio.to_thread(lambda spec=spec: (spec.train_dataset, spec.close()))
            assert [route for route in proxy.routes() if route.startswith("task")] == ["task"] * fetched


# The hosted catalog, which cannot be reached: a stand-in, as the HTTP proxy of both clients, sees every host


def comparable(requests):
    def one(request):
        headers = {k: v for k, v in request.headers.items() if k.startswith("x-") or v == "text/event-stream"}
        if "x-session-id" in headers:
            headers["x-session-id"] = "present"
        if "x-secrets" in headers:
            headers["x-secrets"] = json.loads(base64.b64decode(headers["x-secrets"]))
        return request.host, request.method, request.path, headers, request.body

    return [one(request) for request in requests if request.path != "/ping"]  # pings go by the clock


@pytest.mark.parametrize("variant", [None, "second"])
async def test_catalog_requests_match_the_sdks(sdk, monkeypatch, variant):
    async with proxy_to(sdk) as stand_in:
        stand_in.canned["required-secrets"] = lambda: web.json_response({"secrets": ["token"]})
        monkeypatch.setenv("OPENREWARD_URL", "http://catalog.localhost")
        monkeypatch.setenv("OPENREWARD_API_KEY", "catalog-key")
        monkeypatch.setenv("http_proxy", stand_in.url)
        monkeypatch.setenv("no_proxy", "")
        assert await run_peer("sdk_catalog.py", given=variant) == [["token"], 1]
        expected, stand_in.seen = comparable(stand_in.seen), []

        async with load("Eigent/SETA", env_name=variant) as gym:
            await gym.num_tasks("train")
            await gym.task("train", 1)
            assert await gym.required_secrets() == ["token"]
            secrets = {"OPENAI_API_KEY": "sk", "token": ("abc", ["example.com"])}
            async with gym.open("train", 1, secrets=secrets) as episode:
                await episode.call("echo", {"text": "train 1"})
                assert (await episode.finish()).reward == 1
        assert comparable(stand_in.seen) == expected
        assert {request[0] for request in expected} == {"sessions.catalog.localhost", "api.catalog.localhost"}


async def test_the_two_url_variables_overrule_the_catalogs_hosts(sdk, monkeypatch):
    async with proxy_to(sdk) as sessions, proxy_to(sdk) as platform:
        platform.canned["required-secrets"] = lambda: web.json_response({"secrets": ["token"]})
        monkeypatch.setenv("OPENREWARD_SESSION_URL", sessions.url)
        monkeypatch.setenv("OPENREWARD_API_URL", platform.url)
        async with load("Eigent/SETA", api_key="k") as gym:
            assert (await gym.num_tasks("train"), await gym.required_secrets()) == (70, ["token"])
            with pytest.raises(GymwrightError, match="where the catalog may send the secret 'token'"):
                gym.open("train", 0, secrets={"token": "abc"})
        assert platform.routes() == ["required-secrets"]
