import json
import signal
import socket

import pytest

from gymwright.runs import Store
from tests.runs.test_store import SLOW
from tests.support.commands import run, started
from tests.support.manual import blocks
from tests.support.sampling import completion
from tests.support.tasks import eventually


def test_a_served_model_is_played_stored_and_exported_without_its_key(judge, tmp_path):
    judge.otherwise = lambda request: completion(calls=[("echo", json.dumps({"text": "red apple"}))])
    model = [
        "--model",
        "m",
        "--base-url",
        f"{judge.url}/v1",
        "--model-key",
        "the-key",
        "--request",
        "top_p=0.9",
    ]
    done = run(
        "eval", "example:echo", *model, "--num-tasks", 2, "--group", 2, "--harness", "max_turns=2", "--json"
    )
    report = json.loads(done.stdout)
    assert (report["mean_reward"], report["invalid"], report["stops"]) == (
        0.5,
        0,
        {"environment": 2, "turns": 2},
    )
    assert judge.headers[0]["Authorization"] == "Bearer the-key" and judge.requests[0]["top_p"] == 0.9
    assert not any(b"the-key" in file.read_bytes() for file in (tmp_path / "store").glob("runs.*"))
    assert "Wrote 2 records" in run("export", "--format", "chat", "--min-reward", 1, cwd=tmp_path).stdout
    assert (tmp_path / f"{report['run']}.chat.jsonl").exists()


def test_a_server_that_fails_gives_no_number(judge):
    judge.otherwise = 404
    done = run("eval", "example:echo", "--model", "m", "--base-url", f"{judge.url}/v1", "--num-tasks", 1)
    assert done.returncode == 1 and "none  (0 graded)" in done.stdout and "HTTP 404" in done.stdout


def test_a_server_that_is_down_is_one_line_before_any_rollout(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}/v1"
        done = run("eval", "example:echo", "--model", "m", "--base-url", url)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "start it" in done.stderr
    assert "secret" not in done.stderr and not (tmp_path / "store").exists()


def test_what_breaks_every_episode_is_said_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = run("eval", "example:repair", "--policy", "noop")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.count("warning:") == 1 and "bubblewrap" in done.stderr.splitlines()[-1]


def test_last_looks_past_a_later_audit_that_found_nothing():
    played = json.loads(run("eval", "example:echo", "--policy", "noop", "--num-tasks", 1, "--json").stdout)
    assert run("audit", "example:echo", "--only", "reference").returncode == 0
    assert json.loads(run("signal", "--json").stdout)["run"] == played["run"]
    assert json.loads(run("regrade", "--json").stdout)["parent"] == played["run"]


def test_a_setting_is_regraded_to_the_letter(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"a": 7, "answer": "3"}')
    target = "./rows.jsonl#question=What is {a} // 2, as http://sums.test/./ has it?/"
    assert run("eval", target, "--policy", "reference", cwd=tmp_path).returncode == 0
    again = json.loads(run("regrade", "--json").stdout)
    assert (again["mean_reward"], again["changes"]) == (1, [])


def test_a_ported_file_that_runs_its_server_is_a_target(tmp_path):
    written = blocks("docs/tutorials/measure-signal.md", "python")[0]
    arguments = ["eval", tmp_path / "sums.py", "--policy", "noop"]
    (tmp_path / "sums.py").write_text(written.replace('__name__ == "__main__"', "True"))
    done = run(*arguments)
    assert done.returncode == 0 and "its server is not run" in done.stderr


def test_an_audit_shows_where_set_up_broke(tmp_path):
    (tmp_path / "sums.py").write_text(blocks("README.md", "python")[0].replace("{b}?", "{c}?"))
    done = run("audit", tmp_path / "sums.py")
    assert done.returncode == 2 and "KeyError: 'c' (sums.py, line 11, in get_prompt)" in done.stderr


def test_ctrl_c_keeps_the_run_and_says_how_to_go_on(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    with (
        Store() as store,
        started("eval", tmp_path / "slow.py", "--policy", "noop", "--concurrency", 1) as process,
    ):
        eventually(lambda: store.runs() and store.rows(store.run("last")))
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert "--resume" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("eval example:echo", "say what is to play"),
        ("eval example:echo --model gpt", "--base-url"),
        ("eval example:echo --policy noop --split dev", "no split 'dev'"),
        ("eval example:echo --policy noop --harness max_turn=1", "max_turns"),
        ("signal", "holds no runs"),
    ],
)
def test_mistakes_get_one_line(arguments, said, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    done = run(*arguments.split())
    assert done.returncode == 2 and said in done.stderr and done.stderr.count("\n") == 1, done.stderr
