"""Each driver is a process of its own, as a user's is."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gymwright import load
from gymwright.runs import Store
from tests.harness.test_command import AGENT
from tests.support import commands
from tests.support.cluster import PRIVATE, cluster
from tests.support.judges import user_text
from tests.support.processes import living, processes_in
from tests.support.sampling import completion
from tests.support.tasks import ON_DEBIAN, eventually, paying_for, write_files, write_task
from tests.support.tiny import call, save_tiny_model

pytestmark = pytest.mark.scale

PROJECT = {
    "words.txt": "stone river cloud",
    "helper.py": "import os\nNODE = os.environ.get('NODE', 'driver')\n",
    ".env": "TOKEN=not-for-nodes",
    "env.py": """
import asyncio, logging, os, pathlib, time
import helper
from gymwright import Environment, Resources, ToolCall, ToolOutput, tool

WORDS = pathlib.Path(__file__).with_name("words.txt").read_text().split()

class Where(Environment):
    cpus = blocks = 0
    gate = ""

    @classmethod
    def list_tasks(cls, split):
        return [{"word": word} for word in (WORDS if helper.NODE == "driver" else WORDS[::-1]) * 4]

    @classmethod
    def task_resources(cls, task):
        return Resources(cpus=cls.cpus) if cls.cpus else None

    def get_prompt(self):
        return f"Say {self.task_spec['word']}."

    @tool
    async def say(self, word: str) -> ToolOutput:
        "Say it."
        logging.getLogger("mine").warning("using %s", self.secrets.get("token"))
        time.sleep(self.blocks * (word == "stone"))
        if self.gate:
            pathlib.Path(self.gate, f"{helper.NODE}-{os.getpid()}").touch()
            while not pathlib.Path(self.gate, "open").exists():
                await asyncio.sleep(0.05)
        is_right = word == self.task_spec["word"]
        return ToolOutput.of(f"{helper.NODE} {os.getpid()}", reward=is_right, finished=True)

    def reference(self):
        yield ToolCall(name="say", input={"word": self.task_spec["word"]})
""",
}

FROM_PYTHON = """
import asyncio, os, sys
import ray
from gymwright import Environment, GymwrightError, ToolOutput, load, tool
from gymwright.testing import check_gym

class Mine(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return f"{os.getpid()} {self.secrets['token']}"

    @tool
    def divide(self, by: int) -> ToolOutput:
        "Divide."
        return ToolOutput.of("Done.", reward=1 / by, finished=True)

async def main():
    for target in ("example:reviews", "example:math"):
        async with load(target, ray="local") as gym:
            assert await check_gym(gym) == []
    async with load(Mine, ray="local") as gym:
        async def play(by):
            async with gym.open("train", 0, secrets={"token": "t"}) as episode:
                await asyncio.sleep(0.2)
                await episode.call("divide", {"by": by})
                return episode.messages[0].text, await episode.finish()
        prompts = set()
        while len(prompts) < min(2, os.cpu_count()):
            played = await asyncio.gather(*map(play, range(4)))
            prompts |= {prompt for prompt, _ in played}
        assert f"{os.getpid()} t" not in prompts and all(prompt.endswith(" t") for prompt in prompts)
        assert "ZeroDivisionError" in played[0][1].reason
        assert [outcome.reward for _, outcome in played[1:]] == [1, 1 / 2, 1 / 3]
    try:
        async with load(Mine, ray="local", ray_cpus=1000):
            raise AssertionError("it would wait for ever")
    except GymwrightError as error:
        assert "which this machine lacks" in str(error)
    assert not ray.get_runtime_context().runtime_env.get("working_dir")
    assert os.stat(ray._private.worker._global_node.get_temp_dir_path() + "/..").st_mode & 0o077 == 0
    print("done", flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def nodes():
    with cluster() as made:
        yield made


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    write_files(tmp_path / "project", PROJECT)
    return tmp_path / "project/env.py"


def rollouts(attempts=False):
    with Store() as store:
        return [store.read(row.id)[1] for row in store.rows(store.run("last"), attempts=attempts)]


def listening(processes):
    """The addresses of their listening sockets, in the kernel's hexadecimal."""
    links = {
        os.path.realpath(each) for process in processes for each in Path(f"/proc/{process}/fd").glob("*")
    }
    rows = [
        line.split() for kind in ("tcp", "tcp6") for line in Path("/proc/net", kind).read_text().splitlines()
    ]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and any(f"[{row[9]}]" in link for link in links)
    }


def test_ray_local_uses_several_processes_stays_on_loopback_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray keeps a token there
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    (tmp_path / ".env").write_text("TOKEN=not-for-ray")
    (tmp_path / "driver.py").write_text(FROM_PYTHON)
    # Under `uv run`, and with Ray imported first, as a trainer would have it.
    uv = [sys.executable, "-m", "uv", "run", "--offline", "--no-project", "--python", sys.executable]
    with subprocess.Popen([*uv, "driver.py"], cwd=tmp_path, start_new_session=True, **pipes) as driver:
        assert "done\n" in iter(driver.stdout.readline, "")
        assert {address[-8:] for address in listening(processes_in(driver.pid))} == {"0100007F"}
        driver.communicate(timeout=60)
    eventually(lambda: not processes_in(driver.pid))


def test_the_cluster_is_on_loopback(nodes):
    assert {address[-8:] for address in listening(processes_in(nodes.process.pid))} == {"0100007F"}


def test_a_project_is_sent_once_to_the_node_that_has_room(nodes, project):
    address = nodes.address
    words = ["eval", f"{project}#cpus=2", "--ray", address, "--policy", "reference", "--json"]
    first = commands.run(*words)
    assert json.loads(first.stdout)["mean_reward"] == 1, first.stderr
    assert len({rollout.steps[0].output for rollout in rollouts()}) == 1
    assert rollouts()[0].steps[0].output.startswith("other ")
    assert first.stderr.count("sending ") == 1
    [sent] = nodes.other_cache.glob("gymwright/sent/*/project")
    assert {file.name for file in sent.iterdir()} - {"__pycache__"} == {"words.txt", "helper.py", "env.py"}

    audited = commands.run(
        "audit", f"{project}#cpus=2", "--ray", address, "--num-tasks", 1, "--only", "reference"
    )
    assert (audited.returncode, audited.stderr.count("sending ")) == (0, 0), audited.stderr


def test_a_task_and_its_image_go_to_a_node_and_its_end_state_comes_back(
    nodes, project, with_engine, tmp_path
):
    address = nodes.address
    task = write_task(tmp_path / "task", ON_DEBIAN + "environment.cpus = 2\nenvironment.memory_mb = 256")
    assert commands.run("lock", task).returncode == 0
    done = commands.run("eval", task, "--ray", address, "--policy", "reference", "--group", 3, "--json")
    assert json.loads(done.stdout)["mean_reward"] == 1, done.stderr
    assert (done.stderr.count(f"sending {task}"), done.stderr.count("sending the image")) == (1, 1)
    assert list(nodes.other_cache.glob("gymwright/roots/*/*/files/usr/bin/python3"))
    again = json.loads(commands.run("regrade", "--json").stdout)
    assert (again["rollouts"], again["mean_reward"], again["changes"]) == (3, 1, [])


@pytest.mark.parametrize(("turns", "reward"), [(100, 1), (3, 0.5)])
def test_an_agent_plays_on_a_node_with_its_model_here(
    nodes, project, sandboxed, judge, tmp_path, turns, reward
):
    files = {f"steps/{name}/tests/test.sh": paying_for(f"[ -e {name} ]") for name in "ab"}
    files |= {f"steps/{name}/instruction.md": f"Make {name}" for name in "ab"}
    steps = 'environment.cpus = 2\n[[steps]]\nname = "a"\n[[steps]]\nname = "b"'
    task = write_task(tmp_path / "task", steps, solve=None, files=files)

    def model(request):
        make = f"touch {user_text(request)[-1]}" if turns > 3 or user_text(request)[-1] == "a" else "true"
        call = ("bash", json.dumps({"command": f"{make}; seq 200000"}))
        return "Done." if request["messages"][1:] else completion(calls=[call])

    judge.otherwise, folder = model, write_files(tmp_path / "agent", {"agent.py": AGENT})
    flags = [
        "--agent",
        "python3 /opt/agent/agent.py",
        "--agent-files",
        folder,
        "--harness",
        f"max_turns={turns}",
    ]
    done = commands.run(
        "eval", task, "--ray", nodes.address, "--model", "m", "--base-url", f"{judge.url}/v1", *flags
    )
    [rollout] = rollouts()
    assert (rollout.reward, rollout.stop) == (reward, "agent" if turns > 3 else "turns"), done.stderr
    assert list(nodes.other_cache.glob("gymwright/sent/*/agent/agent.py"))
    assert rollout.steps[0].output.endswith("\n200000")


async def test_a_server_plays_its_own_task_there_masks_secrets_and_drains(nodes, project):
    flags = ["--ray", nodes.address, "--ray-cpus", 2, "--port", 0, "--log-format", "json"]
    with commands.started("serve", project, *flags) as server:
        async with (
            load(server.stdout.readline().split()[-1]) as gym,
            gym.open("train", 0, secrets={"token": "hunter2"}) as episode,
        ):
            server.terminate()
            output = await episode.call("say", {"word": "stone"})
        log = (await asyncio.to_thread(server.communicate))[1]
    assert (output.reward, output.text.split()[0], server.returncode) == (1, "other", 0)
    assert '"message": "using [secret]"' in log and "hunter2" not in log


def test_an_actor_that_is_blocked_is_replaced(nodes, project):
    flags = ["--ray", nodes.address, "--policy", "reference", "--num-tasks", 2, "--concurrency", 1, "--json"]
    done = commands.run("eval", f"{project}#cpus=2,blocks=1000", *flags, "--timeout", 25, "--retries", 0)
    assert [json.loads(done.stdout)[key] for key in ("rollouts", "invalid", "mean_reward")] == [2, 1, 1], (
        done.stderr
    )


def test_a_lost_nodes_episodes_are_invalid_and_are_played_again_elsewhere(nodes, project, tmp_path):
    address = nodes.address
    (gate := tmp_path / "gate").mkdir()
    target = f"{project}#cpus=1,gate={gate}"
    with commands.started("eval", target, "--ray", address, "--policy", "reference", "--json") as run:
        eventually(lambda: len(list(gate.iterdir())) == 3)
        nodes.kill_other_node()
        doomed = {int(file.name.partition("-")[2]) for file in gate.glob("other-*")}
        eventually(lambda: not doomed & {process for process, *_ in living()})
        (gate / "open").touch()
        report, log = run.communicate(timeout=150)
    assert [json.loads(report)[key] for key in ("rollouts", "invalid", "mean_reward")] == [12, 0, 1], log
    lost = [each.outcome.cause for each in rollouts(attempts=True) if each.reward is None]
    assert lost == ["its Ray actor or node was lost"] * 2
    assert {rollout.steps[0].output.split()[0] for rollout in rollouts()} == {"head"}


@pytest.mark.parametrize(
    ("address", "complaint"), [("127.0.0.1:1", "is its head running"), ("head", "HOST:PORT")]
)
def test_a_wrong_address_is_one_line(address, complaint):
    done = commands.run("eval", "example:echo", "--ray", address, "--policy", "noop")
    assert (done.returncode, complaint in done.stderr, done.stderr.count("\n")) == (2, True, 1)


def test_rays_advice_on_its_token_is_shown_whole(nodes, tmp_path):
    variables = os.environ | PRIVATE | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "token"}
    done = commands.run("eval", "example:echo", "--ray", nodes.address, "--policy", "noop", env=variables)
    assert done.returncode == 2 and "set RAY_AUTH_MODE=disabled here too" in done.stderr, done.stderr


def test_it_trains_on_a_cluster(nodes, project, tmp_path):
    config = save_tiny_model(tmp_path / "model", [call("say", word="stone"), call("say", word="river")])
    words = ["train", project, "--model", tmp_path / "model", "--config", json.dumps(config), "--json"]
    words += ["--steps", 1, "--group", 4, "--num-tasks", 2, "--output", tmp_path / "out"]
    done = commands.run(*words, "--ray", nodes.address)
    assert [json.loads(done.stdout)[key] for key in ("rollouts", "invalid")] == [4, 0], done.stderr
    assert {step.output.split()[0] for each in rollouts() for step in each.steps} <= {"head", "other"}
    assert any(each.steps for each in rollouts())
