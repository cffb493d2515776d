"""A real Chromium, against servers that the test starts on loopback."""

import base64
import os
import signal
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from gymwright import Environment, Invalid, load
from gymwright.browser import BrowserTools, Browsing
from gymwright.sandbox import Network

pytestmark = pytest.mark.browser


@pytest.fixture
def site():
    """Starts a server of pages, and gives its port and the requests that it hears."""
    with ExitStack() as stack:

        def start(pages):
            heard = []

            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    heard.append((self.path, self.headers["Cookie"]))
                    page = pages.get(self.path.partition("?")[0], "")
                    self.send_response(302 if page.startswith("http") else 200)
                    self.send_header(
                        *(("Location", page) if page.startswith("http") else ("Content-Type", "text/html"))
                    )
                    self.end_headers()
                    self.wfile.write(page.encode())

                def log_message(self, *_):
                    pass

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server.server_port, heard

        yield start


def surfing(port, home="http://own.test/", **options):
    class Surfing(Environment):
        toolsets = [BrowserTools]

        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def setup(self):
            self.browsing = Browsing(home, {"own.test": port}, **options)

        def get_prompt(self):
            return "Surf."

    return load(Surfing)


def chromiums():
    """Those beneath this process."""
    parents, names = {}, {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            head, _, rest = file.read_text().rpartition(")")
        except OSError:
            continue
        parents[int(file.parent.name)], names[int(file.parent.name)] = int(rest.split()[1]), head
    return [pid for pid in parents if "chrom" in names[pid] and parents.get(parents[pid]) == os.getpid()]


async def test_reading_filling_and_clicking(site):
    form = """<form action=/sent><label>Size <select name=size><option>S<option>L</select></label>
    <label><input type=checkbox name=gift>Gift</label>
    <button name=b value=1>Go</button><button name=b value=2>Go</button>
    </form><script>document.cookie = 'who=me'</script><a href=/long target=_blank>More</a>"""
    port, heard = site({"/": form, "/long": "<p>" + "word " * 200 + "end"})
    async with surfing(port, max_characters=600) as gym, gym.open("train", 0) as episode:
        assert 'combobox "Size"' in (await episode.call("read_page")).text
        for name, arguments in [("click", {"name": "Nothing"}), ("fill", {"name": "Size", "text": "XL"})]:
            assert (await episode.call(name, arguments)).is_error
        await episode.call("fill", {"name": "Size", "text": "L"})
        await episode.call("click", {"name": "Gift"})
        await episode.call("click", {"name": "Go", "nth": 2})
        assert ("/sent?size=L&gift=on&b=2", "who=me") in heard
        assert "More" in (await episode.call("go_back")).text
        assert "start=600" in (await episode.call("open_url", {"url": "long"})).text
        assert (await episode.call("read_page", {"start": 600})).text.endswith("end")
        assert base64.b64decode((await episode.call("screenshot")).blocks[0].data).startswith(b"\x89PNG")
        heard.clear()
        async with gym.open("train", 0):
            assert heard[0] == ("/", None) and len(chromiums()) == 1
    assert not chromiums()


@pytest.mark.parametrize("network", [Network(), Network("allowlist", ["127.0.0.1"])])
async def test_the_network_rule(site, tmp_path, network):
    other_port, reached = site({"/": "elsewhere"})
    other = f"http://127.0.0.1:{other_port}/"
    (secret := tmp_path / "secret.txt").write_text("the answer")
    home = f"<img src={other}image><a href={other}link>Out</a><a href={secret.as_uri()}>File</a>"
    home += f"<script>fetch('{other}fetch')</script>"
    port, _ = site({"/": home, "/away": f"{other}redirect"})
    async with surfing(port, network=network) as gym, gym.open("train", 0) as episode:
        seen = [await episode.call("click", {"name": name}) for name in ("File", "Out")]
        for url in (
            "http://own.test/away",
            other,
            secret.as_uri(),
            f"view-source:{secret.as_uri()}",
            "http://[",
        ):
            seen.append(await episode.call("open_url", {"url": url}))
        assert (await episode.finish()).reward == 0
    assert not any("the answer" in output.text for output in seen)
    paths = {path for path, _ in reached} - {"/favicon.ico"}
    assert paths == ({"/", "/image", "/link", "/fetch", "/redirect"} if network.hosts else set())


async def test_a_page_that_hangs_is_feedback_and_a_lost_browser_is_invalid(site):
    port, _ = site({"/": "<button onclick='for (;;);'>Spin</button>"})
    async with surfing(port, seconds=3) as gym, gym.open("train", 0) as episode:
        assert (await episode.call("click", {"name": "Spin"})).is_error
        assert "Spin" in (await episode.call("open_url", {"url": "/"})).text
        os.kill(*chromiums(), signal.SIGKILL)
        await episode.call("read_page")
        assert isinstance(await episode.finish(), Invalid)
        async with gym.open("train", 0) as later:
            assert "Spin" in (await later.call("read_page")).text


async def test_a_driver_that_dies_names_the_remedy(monkeypatch):
    monkeypatch.setenv("PLAYWRIGHT_NODEJS_PATH", "/bin/false")
    async with surfing(1) as gym, gym.open("train", 0) as episode:
        assert "libatomic1" in episode.outcome.reason


async def test_a_missing_chromium_names_the_remedy(monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_CHROMIUM", "/nowhere/chromium")
    async with surfing(1) as gym, gym.open("train", 0) as episode:
        assert "apt-get install chromium" in episode.outcome.reason


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"home": "own.test"}, "home must start with http://"),
        ({"network": "open"}, "network must be Network(...)"),
        ({"home": "http://unlisted.test/"}, "HTTP 403; name its host in Browsing's sites"),
    ],
)
async def test_a_mistake_in_browsing_is_named(site, options, said):
    async with load(surfing(site({})[0], **options)) as gym, gym.open("train", 0) as episode:
        assert said in (await episode.finish()).reason
