import os
import re
import socket
import urllib.error
import urllib.request
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models

from benchmarks import viewer as benchmark
from gymwright import Graded, GymwrightError, Invalid, Message, TextBlock, Verdict
from gymwright.core.secrets import Redactor
from gymwright.core.world import GymInfo
from gymwright.harness import Rollout, Segment
from gymwright.runs import Store
from gymwright.runs.records import Origin, Place
from gymwright.viewer import Viewer
from gymwright.viewer.rendering import percent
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
    with pytest.raises(GymwrightError, match="it is a file"), Viewer(tmp_path / "runs.sqlite").listen():
        pass


@pytest.fixture
def made():
    """An empty store that is being viewed, and a way to add a group to a run of it."""
    with Store() as store, Viewer().listen() as url:
        infos = {"small": GymInfo("small"), "large": GymInfo("large", maximum=100)}
        kept, groups = store.new_run("train", {k: Origin(info=v) for k, v in infos.items()}, {}), count()

        def add(task, *rollouts, environment="small"):
            place = Place(environment, "train", task, next(groups), 0, 0)
            rollouts = [
                each if isinstance(each, Rollout) else Rollout(outcome=Graded(each)) for each in rollouts
            ]
            return [
                store.add(kept, replace(place, sample=sample), {"name": f"task {task}"}, each, Redactor())
                for sample, each in enumerate(rollouts)
            ]

        yield SimpleNamespace(store=store, add=add, page=lambda path: get(url + path)[1])


def prompted(text, outcome=None):
    return Rollout(
        outcome=outcome or Graded(0), messages=[Message(role="user", blocks=[TextBlock(text=text)])]
    )


def test_signal_is_within_a_group_and_not_between_steps(made):
    for task, *rewards in [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 1), (2, 0), (2, 1)]:
        made.add(task, *rewards)
    pages = [made.page(f"/runs/last/tasks?spread={spread}") for spread in ("some", "none")]
    assert [re.findall(r'title="task (\d)"', page) for page in pages] == [["1"], ["0"]]


def test_each_environment_of_a_mix_has_its_own_colours_and_near_misses_show(made):
    made.add(0, 0.9999, 0.0004)
    made.add(0, 100, 1, environment="large")
    cells = re.findall(
        r'cell (r\d)" href.*\s+title="Rollout \d: reward ([\d.]+)', made.page("/runs/last/tasks")
    )
    assert cells == [("r5", "100"), ("r0", "1"), ("r5", "0.9999"), ("r0", "0.0004")]


def test_a_group_shows_every_prompt_once(made):
    made.add(
        0, Rollout(outcome=Invalid("no set-up")), *map(prompted, ["an odd one", "the usual", "the usual"])
    )
    page = made.page("/runs/last/groups/0")
    assert (page.count("the usual"), page.count("an odd one")) == (1, 1)


def test_coloured_output_is_found_and_long_evidence_shows_its_end(made):
    made.add(0, prompted("\x1b[31mFAILED\x1b[0m", Graded(0, [Verdict("tests", 0, "." * 9000 + "the end")])))
    assert 'title="task 0"' in made.page("/runs/last/tasks?q=failed")
    assert made.page("/rollouts/1").count("the end</pre>") == 2


def test_a_long_text_is_not_cut_inside_a_colour_code(made):
    made.add(0, prompted("\x1b[31mab" * 9000))
    page = made.page("/rollouts/1")
    assert "more characters" in page and "ESC" not in page and "1m" not in page


def test_a_groups_scores_are_news_and_a_damaged_rollout_is_named(made):
    rows, before = made.add(0, 0, 0), made.page("/version")
    made.store.score_group(rows, [0, 0.5])
    assert made.page("/version") != before
    made.store.query("UPDATE transcripts SET segments = x'00' WHERE rollout = 2")
    assert re.search("rollout 2 in .* is damaged", made.page("/rollouts/2"))


def test_a_tokenizer_that_lacks_an_id_is_not_used_and_an_unforeseen_error_has_a_page(tmp_path, monkeypatch):
    Tokenizer(models.WordLevel({"ask": 0}, "ask")).save(str(tmp_path / "tokenizer.json"))
    with Store() as store, Viewer(tokenizer=str(tmp_path)).listen() as url:
        rollout = Rollout(outcome=Graded(1), segments=[Segment(ids=[0, 9], mask=[0, 1], logprobs=None)])
        store.add(store.new_run("eval", {}, {}), Place("e", "train", 0, 0, 0, 0), {}, rollout, Redactor())
        page = get(f"{url}/rollouts/1/tokens")[1]
        assert "has no token 9" in page and "this run did no training" in page
        monkeypatch.setattr("gymwright.viewer.pages.token_spans", None)
        status, page, _ = get(f"{url}/rollouts/1/tokens")
        assert status == 500 and "The viewer failed with TypeError" in page


def test_comparing_unlike_tasks_warns(site):
    pages = [
        get(f"{site.url}/compare?a={site.runs.quiz}&b={b}")[1] for b in (site.runs.task, site.runs.silent)
    ]
    assert ["not like for like" in page for page in pages] == [True, False]


@pytest.mark.parametrize(("hosts", "status"), [([], b"403"), (["proxy.example"], b"200")])
def test_another_user_of_the_machine_is_refused_unless_it_is_shared(tmp_path, monkeypatch, hosts, status):
    with Viewer(tmp_path, hosts=hosts).listen() as url, socket.socket() as client:
        if os.geteuid():
            monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
        else:
            os.fchown(client.fileno(), 65534, 65534)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(100).split()[1] == status


def test_only_none_is_0_percent_and_only_all_is_100():
    shown = [percent(part, 10_000) for part in (0, 1, 9960, 9999, 10_000)]
    assert shown == ["0%", "<0.1%", "99.6%", ">99.9%", "100%"]
