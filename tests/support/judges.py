"""A scripted model on a real socket, speaking OpenAI's API and Anthropic's."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, HANG_UP, REFUSE = object(), object(), object()


def verdict(value, reason="because"):
    return json.dumps({"reason": reason, "verdict": value})


class Scripted:
    """A step is a reply's text, an HTTP status and perhaps a message, bytes, a constant, or a function."""

    def __init__(self):
        self.script, self.otherwise = [], verdict("pass")
        self.requests, self.headers, self.times = [], [], []
        self.over, self.turn = threading.Event(), threading.Lock()

    @property
    def heard(self):
        return json.dumps(self.requests)

    def step(self, request, headers):
        with self.turn:
            self.requests.append(request)
            self.headers.append(headers)
            self.times.append(time.monotonic())
            step = self.script.pop(0) if self.script else self.otherwise
        return step(request) if callable(step) else step


def failing_for(seconds, fault, *, then):
    """Return a step that is `fault` for this long from its first use, and afterwards `then`."""
    began = []

    def step(request):
        began.append(time.monotonic())
        if began[-1] - began[0] < seconds:
            return fault
        return then(request) if callable(then) else then

    return step


def user_text(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def _body(path, step):
    text = "" if step is REFUSE else step
    if path == "/v1/messages":
        ending = "refusal" if step is REFUSE else "end_turn"
        content = [{"type": "text", "text": text}]
        return {"id": "m", "type": "message", "role": "assistant", "content": content, "stop_reason": ending}
    assert path == "/v1/chat/completions"
    ending = "content_filter" if step is REFUSE else "stop"
    return {
        "choices": [{"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": text}}]
    }


@contextmanager
def serving():
    scripted = Scripted()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            step = scripted.step(request, self.headers)
            if step is HANG:
                scripted.over.wait(30)
            if step in (HANG, HANG_UP):
                return
            step, said = step if isinstance(step, tuple) else (step, "scripted")
            status = step if isinstance(step, int) else 200
            if not isinstance(step, bytes):
                step = json.dumps(
                    {"error": {"message": said}} if status != 200 else _body(self.path, step)
                ).encode()
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                if status != 500:  # which is left to the client's own back-off
                    self.send_header("Retry-After-Ms", "10")
                self.end_headers()
                self.wfile.write(step)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        scripted.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield scripted
        finally:
            scripted.over.set()
            server.shutdown()
