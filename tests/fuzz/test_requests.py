"""Bad bodies, headers and paths, sent to a real server."""

import base64
import json
import socket
import uuid
from http.client import HTTPResponse
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gymwright import Environment, Limits, Server, ToolCall, ToolOutput, tool
from gymwright.core.outcome import GroupScore
from gymwright.ors.sse import EventParser
from gymwright.tasks.data.gym import DataGym
from gymwright.tasks.data.options import DataOptions
from tests.support.fuzzing import altered, broken_texts, damaged, fuzz, odd_values, scraps

API_KEY, AUTHOR_KEY, SECRET = "api-key-71c3", "author-key-52e9", "secret-0b8f"
SECRETS = {"token": {"value": SECRET, "allowed_domains": []}}
PATIENCE = 20

TASK = {"split": "train", "index": 0}
CALL = {"name": "echo", "input": {"text": "hello", "times": 1, "shares": {"a": [0.5]}}}
TURN = {"role": "assistant", "blocks": [{"type": "text", "text": "<think>so</think>4"}]}
REQUESTS = [
    ("POST /create", {"secrets": {"token": SECRET}, "env_name": "sturdy", **TASK}),
    ("POST /create", {"task_spec": {"id": 1}}),
    ("POST /create", {"env_name": "sums", "task_spec": {"split": "train", "row": 0, "question": "2+2?"}}),
    ("POST /sturdy/call", CALL),
    ("POST /call", {**CALL, "task_id": "1"}),
    ("POST /finish", {"message": "4"}),
    ("POST /say", {"message": "4"}),
    ("POST /reference", {}),
    ("POST /score_group", {"candidates": [{"messages": [TURN], "metadata": {}}]}),
    *((f"POST /{name}/task", TASK) for name in ("sturdy", "sums")),
    *((f"POST /{name}/task_range", {"split": "train", "start": 0, "stop": 1}) for name in ("sturdy", "sums")),
    *((f"POST /{route}", {"split": "train"}) for route in ("tasks", "num_tasks")),
]
BODILESS = ["POST /ping", "POST /delete", "POST /delete_session", "POST /create_session", "GET /health"]
BODILESS += [f"GET /{route}" for route in "tools splits prompt messages task_tools list_environments".split()]
HEADERS = "X-Session-ID X-API-Key Authorization X-Author-Key X-Secrets X-Deployment Idempotency-Key".split()
HEADERS += "X-Episode-Seed X-Episode-Reward Accept Content-Type Content-Encoding Host Cookie".split()


class Sturdy(Environment):
    """It never breaks, so whatever does is the server's doing."""

    @classmethod
    def list_tasks(cls, split):
        return [{"id": 0}, {"id": 1}]

    async def get_prompt(self):
        return "Say 4."

    @tool
    async def echo(
        self, text: str, times: int = 1, shares: dict[str, list[float]] | None = None
    ) -> ToolOutput:
        """Say it back."""
        return ToolOutput.of(text, metadata={"times": times, "shares": shares})

    async def grade(self, message):
        return float(message == "4")

    async def score_group(self, candidates):
        return [GroupScore(reward=0) for _ in candidates]

    def reference(self):
        yield ToolCall(**CALL)


class Client:
    """Writes the bytes itself, since a library would refuse to send most of them."""

    def __init__(self, url):
        self.port = urlsplit(url).port

    def send(self, line, sid, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Host": "127.0.0.1", "X-API-Key": API_KEY, "X-Author-Key": AUTHOR_KEY, "X-Session-ID": sid}
        usual |= {"X-Secrets": encoded(SECRETS).decode(), "Content-Length": str(len(body))}
        fields = {name: value.encode() for name, value in usual.items()} | dict(headers)
        head = b"".join(b"%b: %b\r\n" % (name.encode(), v) for name, v in fields.items() if v is not None)
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as link:
            link.sendall(b"%b HTTP/1.1\r\n%b\r\n%b" % (line.encode(), head, body))
            with HTTPResponse(link, method=line.split()[0]) as reply:
                reply.begin()
                content = reply.read()
        assert reply.status < 500, content
        assert not any(secret.encode() in bytes(reply.headers) + content for secret in HIDDEN)
        if reply.headers.get_content_type() == "text/event-stream":
            events = dict(EventParser().feed(content))
            assert "end" in events or events == {"error": b"unknown task_id"}, events
            return reply.status, events
        if reply.headers.get_content_type() == "application/json" and content:
            assert reply.status < 400 or json.loads(content)["detail"]
        return reply.status, content

    def survives(self, line, body, headers=()):
        """Sends it to a live session, which must then go on, unless it was properly told to end."""
        live, fresh = uuid.uuid4().hex, uuid.uuid4().hex
        assert self.send("POST /create", live, TASK)[0] == 200
        status, _ = self.send(line, fresh if line == "POST /create" else live, body, headers)
        if line == "POST /create":
            assert status == 200 or self.send("POST /ping", fresh)[0] == 404
            self.send("GET /prompt", fresh)
            self.send("POST /finish", fresh)
            self.send("POST /delete", fresh)
        if not (status == 200 and line.endswith(("finish", "delete", "delete_session"))):
            assert json.loads(self.send("POST /call", live, CALL)[1]["end"])["ok"]
            outcome = json.loads(self.send("POST /finish", live, {"message": "4"})[1]["end"])["outcome"]
            assert outcome["reward"] == 1
        self.send("POST /delete", live)
        return status


def encoded(secrets):
    return base64.b64encode(json.dumps(secrets).encode())


HIDDEN = (API_KEY, AUTHOR_KEY, SECRET, encoded(SECRETS).decode())


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (file := folder / "sums.jsonl").write_text('{"question": "2+2?", "answer": "4"}')
    gyms, limits = [Sturdy, DataGym(file, DataOptions())], Limits(max_body_bytes=50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        with Server(gyms, api_key=API_KEY, author_key=AUTHOR_KEY, limits=limits).listen() as url:
            yield Client(url)


@st.composite
def spoilt_bodies(draw):
    line, body = draw(st.sampled_from(REQUESTS))
    return line, draw(altered(st.just(body)) | damaged(st.just(json.dumps(body).encode())))


def test_the_requests_that_get_spoilt_are_good(client):
    for line, body in [*REQUESTS, *((line, b"") for line in BODILESS)]:
        assert client.survives(line, body) == (404 if line == "POST /say" else 200), line


@fuzz(120)
@given(spoilt_bodies())
def test_a_bad_body_spoils_nothing(client, request_):
    line, body = request_
    status = client.survives(line, body)
    try:
        is_object = isinstance(json.loads(body or "{}") if isinstance(body, bytes) else body, dict)
    except (ValueError, RecursionError):
        is_object = False
    assert is_object or status == 422


header_values = st.one_of(
    st.none(),
    st.lists(scraps, max_size=3).map(b"".join),
    broken_texts.map(lambda text: text.encode(errors="surrogatepass")),
    st.sampled_from([b"sum", b"-7", b"owner/sums", b"Bearer \xff", b"application/json"]),
    altered(st.just(SECRETS)).map(encoded),
    damaged(st.just(encoded(SECRETS))),
).map(lambda value: value and value.replace(b"\n", b""))  # which would begin another header or request


@fuzz(80)
@given(
    st.sampled_from(REQUESTS) | st.sampled_from([REQUESTS[0], *((line, b"") for line in BODILESS)]),
    st.dictionaries(st.sampled_from(HEADERS), header_values, min_size=1, max_size=2),
)
@example(REQUESTS[0], {"Content-Length": b"0" * 5000})
def test_a_bad_header_spoils_nothing(client, request_, headers):
    line, body = request_
    status = client.survives(line, b"" if "Content-Length" in headers else body, headers)
    if "X-API-Key" in headers and line != "GET /health":
        assert status in (400, 401)


segments = broken_texts.map(lambda text: quote(text, errors="surrogatepass")) | st.sampled_from(
    ["sturdy", "SUMS", "call", "task", "tools", "%", "%zz", "?a=%ff", "[", "//["]
)


@fuzz(40)
@given(st.sampled_from(["GET", "POST", "PUT", "HEAD", "OPTIONS"]), st.lists(segments, max_size=3), odd_values)
def test_a_bad_path_spoils_nothing(client, method, path, body):
    client.survives(f"{method} /{'/'.join(path)}", body)
