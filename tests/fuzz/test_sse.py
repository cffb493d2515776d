"""Event streams, and what the client makes of a server's replies."""

import asyncio
import json
import math
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from gymwright import Graded, GymwrightError, Invalid, load
from gymwright.core.episode import BROKEN
from gymwright.ors import sse, wire
from gymwright.ors.client import transport
from gymwright.ors.server.listener import Listener, bind
from tests.support.fuzzing import altered, broken_texts, cuts, damaged, finite, fuzz, json_values, pieces

WORDS = [b"event:", b"data:", b"data", b"event: end\n", b"id:", b":", b" ", b"\n", b"\r\n", b"\r", b"\n\n"]
junk = st.lists(st.sampled_from(WORDS) | st.binary(max_size=4), max_size=30).map(b"".join)


def events_of(*received):
    parser = sse.EventParser()
    return [event for piece in received for event in parser.feed(piece)]


def stream_of(result):
    """Unlike ours, another server may write NaN."""
    return sse.event("task_id", b"1") + b"".join(sse.result_events(json.dumps(result).encode()))


@fuzz(150)
@given(junk, cuts)
def test_any_cut_of_any_stream_gives_the_same_events(stream, places):
    whole = events_of(stream)
    assert events_of(*pieces(stream, places)) == whole
    assert events_of(*(bytes([byte]) for byte in stream)) == whole


@fuzz(80)
@given(junk, st.lists(st.binary().map(lambda data: data.replace(b"\n", b"")), max_size=4), cuts)
def test_events_come_intact_after_junk_and_between_heartbeats(before, sent, places):
    ended = before + b"\n\n"
    stream = ended + sse.HEARTBEAT.join(sse.event("chunk", data) for data in sent)
    assert events_of(*pieces(stream, places)) == events_of(ended) + [("chunk", data) for data in sent]


@fuzz(80)
@given(json_values, st.integers(0, 60), cuts)
def test_a_payload_round_trips_wherever_it_is_chunked(value, before_the_edge, places):
    sent = [" " * (sse.CHUNK_SIZE - 14 - before_the_edge), value]
    events = events_of(*pieces(b"".join(sse.result_events(wire.encode(sent))), places))
    assert [name for name, _ in events] == ["chunk"] * (len(events) - 1) + ["end"]
    assert all(len(data) <= sse.CHUNK_SIZE for _, data in events)
    assert json.loads(b"".join(data.strip() for _, data in events)) == json.loads(json.dumps(sent))


TEXT = {"type": "text", "text": "paid", "detail": None}
TOOLS = {"tools": [{"name": "pay", "description": "", "input_schema": {"type": "object"}}]}
EXTENSION = {"info": {"name": "lab", "floor": 0, "maximum": 1}, "max_body_bytes": 9999, "idle_timeout": 900}
RESULT = {"ok": True, "output": {"blocks": [TEXT], "reward": 0.5, "finished": True, "metadata": {}}}
VERDICT = {"name": "paid", "score": 0.5, "weight": 1}
GRADED = {"kind": "graded", "reward": 0.5, "step_rewards": [0.5], "verdicts": [VERDICT]}
RESULTS = [RESULT, {**RESULT, "outcome": GRADED}, {"ok": False, "error": "No.", "reason": "not_found"}]
LISTINGS = {
    "list_environments": ["lab"],
    "tools": {**TOOLS, "gymwright": EXTENSION},
    "splits": [{"name": "train", "type": "train"}, "test"],
    "num_tasks": {"num_tasks": 1},
    "task": {"task": {"id": 1}},
    "tasks": {"tasks": [{"id": 1}]},
}
USUAL = {
    **LISTINGS,
    "create_session": {"sid": "s"},
    "messages": [{"role": "user", "blocks": [TEXT]}],
    "task_tools": TOOLS,
    "finish": {"outcome": {"kind": "graded", "reward": 0}},
}
PLAIN = {"tools": TOOLS}


@pytest.fixture(scope="module")
def puppet():
    """A server's URL, and its replies by route: JSON, or a status and the pieces of a stream."""
    replies = {}

    async def answer(request):
        reply = {**USUAL, **replies}.get(request.url.path.rpartition("/")[2], {})
        is_stream = isinstance(reply, tuple)
        status, parts = reply if is_stream else (200, [json.dumps(reply).encode()])

        async def body():
            for part in parts:
                yield part

        await request.body()
        return StreamingResponse(
            body(), status, media_type="text/event-stream" if is_stream else "application/json"
        )

    async def prepare():
        pass

    app = Starlette(routes=[Route("/{path:path}", answer, methods=["GET", "POST"])])
    with Listener(app, prepare, bind("127.0.0.1", 0)) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "BACKOFF", (0,))

        def answering(**given):
            replies.clear()
            replies.update(given)
            return url

        yield answering


async def play(url):
    async with asyncio.timeout(20), load(url) as gym, gym.open("train", 0) as episode:
        return await episode.call("pay"), await episode.finish()


@fuzz(25)
@given(broken_texts, st.integers(1, 500), finite, cuts)
async def test_the_client_reads_a_result_however_it_arrives(puppet, unit, repeats, reward, places):
    text = json.loads(json.dumps(unit * repeats))
    sent = {**RESULT["output"], "blocks": [{**TEXT, "text": text}], "reward": reward}
    stream = stream_of({"ok": True, "output": sent})
    output, outcome = await play(puppet(**PLAIN, call=(200, pieces(stream, places))))
    assert (output.text, outcome.reward) == (text, float(reward))


@fuzz(20)
@given(st.integers(0, len(stream_of(RESULT)) - 1), st.sampled_from([PLAIN, {}]))
async def test_a_stream_that_ends_early_is_never_a_number(puppet, length, dialect):
    output, outcome = await play(puppet(**dialect, call=(200, [stream_of(RESULT)[:length]])))
    assert isinstance(outcome, Invalid)
    assert output.text == BROKEN


bad_streams = altered(st.sampled_from(RESULTS)).map(stream_of) | damaged(
    st.sampled_from(RESULTS).map(stream_of)
)


@fuzz(80)
@given(bad_streams | junk, st.sampled_from([200, 200, 200, 400, 500]), st.sampled_from([PLAIN, {}]))
@example(stream_of({**RESULT, "outcome": {**GRADED, "step_rewards": [math.nan]}}), 200, {})
@example(stream_of({**RESULT, "outcome": {**GRADED, "verdicts": [{**VERDICT, "weight": math.inf}]}}), 200, {})
@example(sse.HEARTBEAT, 200, {})
async def test_a_spoilt_result_is_invalid_or_wholly_finite(puppet, stream, status, dialect):
    output, outcome = await play(puppet(**dialect, call=(status, [stream])))
    if isinstance(outcome, Graded):
        assert status == 200
        figures = [figure for verdict in outcome.verdicts for figure in (verdict.score, verdict.weight)]
        assert all(map(math.isfinite, filter(None, [outcome.reward, *outcome.step_rewards, *figures])))
    else:
        assert output.text == BROKEN


@fuzz(80)
@given(
    st.sampled_from(list(LISTINGS)).flatmap(lambda r: st.tuples(st.just(r), altered(st.just(LISTINGS[r]))))
)
@example(("num_tasks", {}))
@example(("num_tasks", {"num_tasks": math.inf}))
@example(("num_tasks", {"num_tasks": -1}))
@example(("splits", [None]))
@example(("task", {"task": None}))
@example(("tasks", {"tasks": "abc"}))
@example(("list_environments", ["\ud800"]))
async def test_a_spoilt_listing_is_refused_or_has_the_right_types(puppet, spoilt):
    with suppress(GymwrightError):
        async with load(puppet(**dict([spoilt]))) as gym:
            assert all(isinstance(split.name, str) for split in await gym.splits())
            assert await gym.num_tasks("train") >= 0
            tasks = [await gym.task("train", 0), *await gym.tasks("train")]
            assert all(isinstance(task, dict) for task in tasks)
