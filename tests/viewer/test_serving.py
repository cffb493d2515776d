import urllib.error
import urllib.request

import pytest

from benchmarks import viewer as benchmark
from gymwright.runs import Store
from gymwright.viewer import Viewer
from tests.support.commands import run, started

pytestmark = pytest.mark.xdist_group("viewer")


def get(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.status, reply.read().decode(), reply.headers
    except urllib.error.HTTPError as reply:
        return reply.code, reply.read().decode(), reply.headers


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("rebound.test", 403),
        ("localhost.rebound.test", 403),
        ("[", 403),
    ],
)
def test_the_host_is_checked_and_every_answer_has_the_policy(site, host, status):
    found, _, headers = get(site.url, Host=host)
    assert found == status and headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/runs/nope", 404, "no run"),
        (f"/rollouts/{10**30}", 404, "no rollout"),
        ("/rollouts/1/parts/999", 404, "no part"),
        ("/runs/last/groups/99", 404, "no group"),
        ("/runs/last/tasks?least=nan", 400, "least"),
        ("/static/../app.py", 404, "no such page"),
        ("/rollouts/1/diff", 200, "no workspace"),
        ("/rollouts/1/tokens", 200, "no token ids"),
    ],
)
def test_what_is_not_there_says_so(site, path, status, said):
    found, text, _ = get(site.url + path)
    assert found == status and said in text


def test_pages_of_tasks_hold_each_once_and_a_long_rollout_has_every_turn(tmp_path):
    with Store() as store, Viewer().listen() as url:
        benchmark.fill(store, 960)
        paths = benchmark.pages(store)
        texts = {name: get(url + path)[:2] for name, path in paths.items()}
        both = "".join(get(f"{url}{paths['Tasks']}?sort=spread&page={page}")[1] for page in (1, 2))
    assert {status for status, _ in texts.values()} == {200} and 'id="turn-500"' in texts[
        "A rollout of 500 turns"
    ][1]
    assert [both.count(f'title="task {number}"') for number in range(60)] == [1] * 60


def test_the_command(tmp_path):
    with started("view", "--port", 0, "--allow-host", "box.test") as process:
        url = process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:") and get(url, Host="box.test")[0] == 200
        assert "choose another port" in run("view", "--port", url.rpartition(":")[2].strip("/")).stderr
    assert "no model in the local cache" in run("view", "--tokenizer", tmp_path).stderr
    (tmp_path / "runs.sqlite").write_text("not a database" * 99)
    done = run("view", "--store", tmp_path, "--port", 0)
    assert done.returncode == 2 and "cannot be used" in done.stderr
