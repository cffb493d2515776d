"""The commands, as processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gymwright import Server, load
from tests.support.commands import run, started
from tests.support.lab import EVENTS, Lab, wait_until
from tests.support.tiny import call, save_tiny_model

TWO = """
from gymwright.examples.echo import EchoEnvironment

class One(EchoEnvironment):
    def teardown(self):
        print("torn down", flush=True)

class Two(EchoEnvironment):
    pass
"""


@pytest.fixture
def model_options(tmp_path):
    config = save_tiny_model(tmp_path / "model", [call("pay", reward=1, finished=True), call("crash")])
    (tmp_path / "config.json").write_text(json.dumps(config))
    return ["--model", tmp_path / "model", "--output", tmp_path / "out", "--config", tmp_path / "config.json"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_serve_several_targets_on_loopback_and_stop_cleanly(tmp_path, stop):
    (tmp_path / "two.py").write_text(TWO)
    with started("serve", tmp_path / "two.py", "example:reviews", "--port", 0, "--api-key", "k") as server:
        *words, url = server.stdout.readline().split()
        assert " ".join(words) == "Serving one, two, reviews at" and url.startswith("http://127.0.0.1:")
        async with load(url, env_name="one", api_key="k") as gym, gym.open("train", 0) as episode:
            assert (await episode.call("echo", {"text": "red apple"})).reward == 1
            server.send_signal(stop)
            assert server.communicate() == ("torn down\n", "")


def test_train_over_http_prints_one_json_document(serve, model_options, tmp_path):
    url = serve(Lab, api_key="k")
    done = run(
        "train", url, *model_options, "--api-key", "k", "--steps", 2, "--config", "beta=0.04", "--json"
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["steps"], report["before"]["samples"], report["after"]["samples"]) == (2, 8, 8)
    assert "step 2/2  reward" in done.stderr and "reference check skipped" in done.stderr
    state = json.loads((tmp_path / "out" / "checkpoint-2" / "trainer_state.json").read_text())
    assert any("kl" in entry for entry in state["log_history"])


def test_interrupting_train_leaves_no_session(serve, model_options):
    server = Server([Lab])
    with started("train", serve(server), *model_options, "--steps", 9999, "--eval-tasks", 0) as training:
        while not training.stderr.readline().startswith("step 1/"):
            assert training.poll() is None
        wait_until(lambda: server.live_sessions > 1)
        training.send_signal(signal.SIGINT)
        assert "Traceback" not in training.communicate()[1] and training.returncode == 130
    assert server.live_sessions == 0 and EVENTS.count("setup") == EVENTS.count("teardown")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve missing.py", "missing.py: no such file"),
        ("serve example:echo example:echo", "two environments are called"),
        ("serve example:echo --port {port}", "already in use"),
        ("serve {url}#nope --port 0", "no environment 'nope'"),
        ("serve {here}/test_comands.py", "did you mean"),
        ("serve {here}/nothing.jsonl", "no such file; check the path"),
        ("audit tasks/totals/task.toml", "give tasks/totals in place of"),
        ("new quiz.csv", "an environment as it is"),
        ("train example:echo --model m --split dev", "no split 'dev'"),
        ("train example:echo --model m --config missing.yaml", "field=value or a file"),
        ("train example:echo --model m --secret UNSET_VARIABLE", "is not set"),
    ],
)
def test_a_mistake_is_one_line_and_exit_2(serve, arguments, message):
    url = serve(Lab)
    done = run(*arguments.format(here=Path(__file__).parent, url=url, port=url.rpartition(":")[2]).split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['trl'] = None; from gymwright.cli import main; main()"
    arguments = ["train", "example:echo", "--model", "m", "--output", "unused"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == 2 and "'train' extra" in done.stderr


def test_a_short_run_of_invalid_rollouts_exits_1(serve, model_options):
    class Broken(Lab):
        def grade(self, message):
            raise OSError

        pay = None

    done = run("train", serve(Broken), *model_options, "--steps", 1, "--eval-tasks", 0)
    assert done.returncode == 1 and "Invalid rollouts:         8 of 8" in done.stdout
