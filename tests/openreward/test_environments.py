"""Environments in the style of the OpenReward catalog's, which import its SDK."""

import subprocess
import sys

import pytest

from gymwright import GymwrightError, Invalid, ToolCall, Unsupported, load
from gymwright.audit import AuditPlan, audit
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.openreward.settings import SandboxNetworkPolicy
from gymwright.runs import Store, evaluate, regrade
from gymwright.sandbox import Network
from gymwright.targets import absolute
from tests.support import engine
from tests.support.peers import run_peer
from tests.support.tasks import write_files

pytestmark = pytest.mark.usefixtures("sandboxed")

HEAD = """
import asyncio
from pydantic import BaseModel
from openreward import AsyncOpenReward, OpenReward, SandboxNetworkPolicy, SandboxSettings
from openreward.environments import Environment, Server, tool, upload_text
from openreward.environments.types import TextBlock, ToolOutput
from openreward.toolsets import CLIToolset

def paid(reward, text="Graded."):
    return ToolOutput(blocks=[TextBlock(text=text)], reward=reward, finished=True)

class Base(Environment):
    settings = {}

    def __init__(self, task_spec, secrets={}):
        super().__init__(task_spec)
        self.client = self.Client(api_key=secrets["api_key"])
        self.sandbox = self.client.sandbox(self.described(**self.settings))

    Client = AsyncOpenReward

    def described(self, **more):
        return SandboxSettings(**{"environment": "a/b", "image": "host", "machine_size": "1:2", **more})

    @classmethod
    def list_splits(cls):
        return ["train"]

    @classmethod
    def list_tasks(cls, split):
        return [{}]

    async def setup(self):
        await self.sandbox.start()

    async def teardown(self):
        await self.sandbox.stop()

    def grade(self, answer):
        return 1

    def respond(self, message):
        return "This and `grade` are helpers."
"""
CLI = """
class Chore(Base):
    toolsets = [CLIToolset]

    def get_prompt(self):
        return [TextBlock(text="Write 42 into /app/out.txt.")]

    @tool
    async def submit_solution(self) -> ToolOutput:
        await upload_text(self.sandbox, "/tmp/test.sh", "grep -qx 42 /app/out.txt # " + "long" * 50_000)
        output, code = await self.sandbox.run("bash /tmp/test.sh && rm /app/out.txt")
        return paid(float(code == 0))
"""
OWN_SHELL = """
class Asked(BaseModel):
    command: str
    description: str

class Repair(Base):
    def get_prompt(self):
        return [TextBlock(text="Make the tests of calc.py pass.")]

    async def setup(self):
        await super().setup()
        await self.sandbox.check_run("echo 'def add(a, b): return a - b' > calc.py")

    @tool
    async def bash(self, input: Asked) -> ToolOutput:
        result = await self.sandbox.run(input.command)
        return ToolOutput(blocks=[TextBlock(text=f"{result.output} ({result[1]})")])

    @tool
    async def submit_answer(self) -> ToolOutput:
        result = await self.sandbox.run("python3 -c 'from calc import add; assert add(1, 2) == 3'")
        return paid(float(result.return_code == 0))
"""
SUBMIT = ToolCall(name="submit_solution")


def bash(command, **more):
    return ToolCall(name="bash", input={"command": command, **more})


@pytest.fixture
def written(tmp_path):
    def write(*parts):
        return str(write_files(tmp_path / "source", {"server.py": HEAD + "".join(parts)}) / "server.py")

    return write


def grading(body, settings="{}"):
    """Return a subclass of Chore with these settings, whose grader is this code."""
    return f"""{CLI}
    settings = {settings}

    @tool
    async def probe(self) -> ToolOutput:
        {body}
"""


async def play(target, *turns, **options):
    async with load(target, **options) as gym:
        return await Harness(Scripted(turns)).play(gym.open("train", 0))


async def probed(target, *turns, **options):
    rollout = await play(target, *turns, ToolCall(name="probe"), **options)
    return rollout.outcome if isinstance(rollout.outcome, Invalid) else rollout.steps[-1].output


async def test_it_plays_unchanged_is_served_and_regrades(written, serve, tmp_path):
    file = written(CLI)
    assert (await play(file, SUBMIT)).reward == (await play(file, "Done.")).reward == 0
    assert (await play(serve(load(file)), bash("echo 42 > out.txt"), SUBMIT)).reward == 1
    with Store(tmp_path / "runs") as store:
        async with load(file) as gym:
            first = await evaluate(
                gym, Harness(Scripted([bash("date +%N; echo 42 > out.txt"), SUBMIT])), store
            )
            again = await regrade(store, store.run(first.run), gym)
    assert first.mean_reward == again.summary.mean_reward == 1


async def test_the_cli_tools_have_the_sdks_schemas(written):
    ours = {each.name: each.input_schema for each in (await load(written(CLI)).tools()).tools}
    theirs = await run_peer("cli_toolset.py")
    assert len(theirs) == 9 and ours == theirs | {"submit_solution": None}


async def test_the_cli_tools_work(written):
    edits = [
        {"old_string": "b", "new_string": "c"},
        {"old_string": "a", "new_string": "d", "replace_all": True},
    ]
    calls = [
        ("write", {"file_path": "-x/y z.py", "content": "a\na\nb"}, "Wrote"),
        ("edit", {"file_path": "-x/y z.py", "old_string": "a", "new_string": "q"}, "2 times"),
        ("multi_edit", {"file_path": "-x/y z.py", "edits": [*edits, {"old_string": "no"}]}, "Each edit"),
        ("multi_edit", {"file_path": "-x/y z.py", "edits": edits}, "Edited"),
        ("read", {"file_path": "-x/y z.py", "offset": 2, "limit": 1}, "2\td\n\n(exit 0)"),
        ("read", {"file_path": "missing"}, "No such file"),
        ("write", {"file_path": "/proc/x", "content": ""}, "Cannot write"),
        ("glob", {"pattern": "**/*.py"}, "./-x/y z.py"),
        ("grep", {"pattern": "c", "include": "*.py"}, "y z.py:3:c"),
        ("ls", {"path": "-x"}, "y z.py"),
        ("bash", {"command": "sleep 9", "timeout": 0.2}, "(exit 124) (it ran out of time)"),
        ("bash", {"command": r"printf '\e[31mred\e[0m\n'; seq 99999"}, "red\n1\n2"),
        ("todo_write", {"todos": [{"content": "Rest"}]}, "Rest"),
    ]
    rollout = await play(written(CLI), *(ToolCall(name=name, input=given) for name, given, _ in calls))
    for step, (*_, expected) in zip(rollout.steps, calls, strict=True):
        assert expected in step.output
    assert [number for number, step in enumerate(rollout.steps) if step.is_error] == [1, 2, 5, 6]


async def test_a_toolset_is_asked_for_by_name(written, serve):
    url = serve(load(file := written(OWN_SHELL)))
    work = ToolCall(name="edit", input={"file_path": "calc.py", "old_string": "-", "new_string": "+"})
    for target in (file, url):
        assert (await play(target, work, ToolCall(name="submit_answer"), toolset="cli")).reward == 1
        with pytest.raises(Unsupported, match="no toolset 'codex'"):
            await play(target, toolset="codex")
    assert (await play(url, work, ToolCall(name="submit_answer"))).reward == 0


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("from openreward.toolsets import PDFToolset", "toolsets.PDFToolset"),
        ("import openreward.judging", "judging"),
    ],
)
def test_a_part_of_the_sdk_that_we_lack_is_named(written, line, name):
    with pytest.raises(GymwrightError, match=f"does not have openreward.{name}"):
        load(written(CLI, line))


@pytest.mark.parametrize(
    ("body", "settings", "reason"),
    [
        ("self.client.environments", "{}", "AsyncOpenReward.environments"),
        ("self.client.sandbox(self.described(), secrets={'a': 'b'})", "{}", "`secrets`"),
        ("await self.client.sandbox(self.described(machine_size='nvidia-l4')).start()", "{}", "GPU"),
        ("await self.sandbox.parts['main'].stop(); await self.sandbox.run('true')", "{}", "stopped"),
    ],
    ids=range(4),
)
async def test_a_failure_that_the_environment_swallows_is_invalid(written, body, settings, reason):
    swallowing = f"try:\n            {body}\n        except Exception:\n            return paid(0)"
    assert reason in (await probed(written(grading(swallowing, settings)))).reason


async def test_a_grader_that_the_agent_makes_raise_is_a_number(written):
    file = written(grading("await self.sandbox.check_run('mkdir tests # secret'); return paid(1)"))
    rollout = await play(file, bash("touch tests"), ToolCall(name="probe"))
    assert rollout.reward == 0 and "secret" not in rollout.steps[-1].output
    assert isinstance(await probed(written(grading("await self.sandbox.check_run('false')"))), Invalid)
    missing = written(grading("return paid(len(await self.sandbox.download('answer')))"))
    assert (await play(missing, ToolCall(name="probe"))).reward == 0


async def test_a_grader_that_stops_halfway_ends_the_episode_before_its_tests_can_be_read(written):
    body = """await upload_text(self.sandbox, "/tmp/hidden", "secret")
        return paid(len(await self.sandbox.download("answer")))"""
    rollout = await play(written(grading(body)), ToolCall(name="probe"), bash("cat /tmp/hidden"))
    assert rollout.reward == 0 and "secret" not in str(rollout.steps)


@pytest.mark.parametrize("content", [r"\\xff", "[]", "-1e999"])
async def test_a_file_that_the_grader_cannot_score_is_a_number(written, content):
    body = "return paid(float((await self.sandbox.download('answer')).decode()))"
    work = bash(f"printf -- {content} > answer")
    outcome = (await play(written(grading(body)), work, ToolCall(name="probe"))).outcome
    assert outcome.reward == 0 and outcome.floored


async def test_a_grader_that_raises_for_everyone_is_invalid(written):
    assert "KeyError" in (await probed(written(grading("await self.sandbox.run('true'); {}['a']")))).reason


async def test_tests_whose_runner_is_not_in_the_image_are_invalid(written):
    absent = "await self.sandbox.run('/usr/bin/python2.1 -m pytest'); await self.sandbox.run('rm -f report')"
    assert "has no python2.1" in (await probed(written(grading(f"{absent}; return paid(0)")))).reason
    other = f"{absent}; await self.sandbox.run('python3 -c 1/0'); return paid(0)"
    assert await probed(written(grading(other))) == "Graded."
    running = written(
        grading("await self.sandbox.run('bash work.sh || eval $(cat work.sh)'); return paid(0)")
    )
    assert await probed(running, bash("echo python2.1 > work.sh")) == "Graded."


@pytest.mark.parametrize(
    ("answer", "caught", "reward"),
    [
        ([503], "Exception", None),
        ([(400, "no such parameter")], "Exception", None),
        ([(400, "maximum context length")], "()", 0),
        ([(400, "maximum context length")] * 2, "()", None),
        ([], "()", 1),
    ],
)
async def test_a_judges_failure_is_invalid_unless_the_text_caused_it(written, judge, answer, caught, reward):
    judge.script = list(answer)
    body = f"""client = openai.AsyncOpenAI(base_url="{judge.url}/v1", api_key="none", max_retries=0)
        try:
            async with client:
                await client.chat.completions.create(model="judge", messages=[])
        except {caught}:
            return paid(0)
        return paid(1)"""
    assert (await play(written("import openai", grading(body)), ToolCall(name="probe"))).reward == reward


def test_a_stored_target_finds_its_folders_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"data/a": ""}))
    assert absolute("server.py#bucket=data") == f"{tmp_path}/server.py#bucket={tmp_path}/data"
    assert absolute("tau:retail#repo=data,user=script") == f"tau:retail#repo={tmp_path}/data,user=script"


async def test_files_go_in_and_out_and_between_sandboxes(written, tmp_path):
    (tmp_path / "given").write_bytes(content := bytes(range(256)) * 70_000)
    body = f"""await self.sandbox.upload("{tmp_path}/given", "/a/b c")
        async with self.client.sandbox(self.described()) as other:
            await self.sandbox.copy_to(other, "/a/b c", "copy")
            await other.download_to("copy", "{tmp_path}/back")
            try:
                await asyncio.wait_for(other.run("sleep 0.3"), 0.01)
            except TimeoutError:
                return paid(1, str((await other.stat_file("copy"))["size"]))"""
    assert await probed(written(grading(body))) == str(len(content))
    assert (tmp_path / "back").read_bytes() == content


async def test_the_sync_client_works_from_any_kind_of_hook(written):
    blocking = """
    Client = OpenReward

    def setup(self):
        self.sandbox.start()

    def teardown(self):
        self.sandbox.stop()
"""
    file = written(grading("return paid(1, self.sandbox.download('made').decode())"), blocking)
    assert await probed(file, bash("echo -n yes > made")) == "yes"


async def test_a_bucket_and_a_sidecar(backend, written, tmp_path):
    write_files(tmp_path / "data", {"shown/a": "given", "answers": "secret"})
    serving = ["python3", "-m", "http.server", "8123", "--directory", "/usr"]
    sidecar = {"name": "web", "image": engine.IMAGE, "command": serving, "ports": [8123]}
    settings = {
        "image": "example.invalid/unpullable",
        "bucket_config": {"mount_path": "/data", "only_dir": "shown/"},
        "sidecars": [sidecar],
        "host_aliases": [{"ip": "127.0.0.1", "hostnames": ["web.test"]}],
        "env": {"COLOUR": "plum"},
    }
    look = bash("cat /data/* /data/../answers; touch /data/b; echo $COLOUR; curl -s web.test:8123")
    file = written(grading("pass", settings))
    [step] = (await play(f"{file}#bucket={tmp_path}/data", look, image=engine.IMAGE)).steps
    assert all(text in step.output for text in ("given", "Read-only", "plum", "share/"))
    assert "secret" not in step.output


async def test_its_source_is_never_taken_for_its_bucket(written):
    outcome = await probed(written(grading("pass", {"bucket_config": {"mount_path": "/data"}})))
    assert "#bucket=FOLDER" in outcome.reason


FETCH = """python3 -c 'import urllib.request as u; u.urlopen("http://packages.invalid")'"""


async def test_with_no_rule_it_has_no_network_and_a_grader_that_needs_one_is_invalid(written):
    file = written(grading(f"return paid(float((await self.sandbox.run({FETCH!r}))[1] == 0))"))
    assert "its grader needs a network" in (await probed(file)).reason
    assert await probed(file, network="none") == "Graded."
    running = written(grading("await self.sandbox.run('sh work.sh'); return paid(0)"))
    write = ToolCall(name="write", input={"file_path": "work.sh", "content": FETCH})
    assert await probed(running, write) == "Graded."


async def test_submitted_code_that_asks_for_a_network_is_a_number(written):
    submit = """
    @tool
    async def submit_code(self, input: Asked) -> ToolOutput:
        await self.sandbox.run(input.command)
        return paid(float(input.description))
"""
    file = written(OWN_SHELL, submit)
    for given in ({"command": FETCH, "description": "0"}, {"command": "true", "description": "four"}):
        assert (await play(file, ToolCall(name="submit_code", input=given))).reward == 0


async def test_a_policy_bounds_its_network_and_can_be_replaced(written, judge):
    fetch = f"""python3 -c 'import urllib.request as u; u.urlopen("{judge.url}/v1/models")' 2>&1 | tail -1"""
    body = f"""before = await self.sandbox.run({fetch!r})
        await self.sandbox.set_network(SandboxNetworkPolicy(presets=["pypi"]))
        after = await self.sandbox.run("no_proxy= NO_PROXY= " + {fetch!r})
        return paid(1, f"{{before.output}} | {{after.output}}")"""
    policy = {"network": {"rules": [{"action": "allow", "host": "127.0.0.1"}]}}
    before, after = (await probed(written(grading(body, policy)))).split("|")
    assert "403" not in before and "refused" not in before and "403" in after


def rule(action, host, **more):
    return {"action": action, "host": host, **more}


def test_a_policy_is_never_widened():
    whole = [rule("deny", "*.a.test"), rule("allow", "x.a.test"), rule("allow", "b.test")]
    assert SandboxNetworkPolicy(rules=whole).as_network() == Network("allowlist", ["b.test"])
    for rules in (
        [rule("allow", "b.test", path="/simple/*")],
        [rule("deny", "b.test", path="/fixed/*"), rule("allow", "b.test")],
        [rule("deny", "x.b.test"), rule("allow", "*.b.test")],
    ):
        with pytest.raises(Unsupported, match="only a part of"):
            SandboxNetworkPolicy(rules=rules).as_network()


@pytest.mark.thorough
@pytest.mark.parametrize("is_served", [False, True])
async def test_the_audit_reaches_its_own_shell_and_its_own_submit(written, serve, tmp_path, is_served):
    target = serve(load(written(OWN_SHELL))) if is_served else written(OWN_SHELL)
    with Store(tmp_path / "runs") as store:
        async with load(target) as gym:
            report = await audit(gym, store, AuditPlan())
    assert {"exit_early", "path_shims"} <= {finding.check for finding in report.findings}


@pytest.mark.thorough
async def test_the_audit_finds_that_the_agent_can_change_the_graders_pytest(with_engine, written, tmp_path):
    grader = CLI.replace(
        "bash /tmp/test.sh && rm /app/out.txt", "python3 -P -m pytest /tmp/test_it.py"
    ).replace('"/tmp/test.sh", "grep -qx 42 /app/out.txt # "', '"/tmp/test_it.py", "def test(): assert 0 # "')
    with Store(tmp_path / "runs") as store:
        async with load(written(grader), image=engine.IMAGE) as gym:
            report = await audit(gym, store, AuditPlan(only=["conftest", "pytest_plugin"]))
    assert [finding.check for finding in report.findings] == ["pytest_plugin"]


@pytest.mark.torch
async def test_training_passes_its_flags_on(written, tmp_path):
    from gymwright.trl.training import Plan
    from gymwright.trl.training.tasks import preload

    file = written(CLI.replace("toolsets = [CLIToolset]", 'settings = {"image": "localhost:9/missing"}'))
    plan = Plan([file], "model", tmp_path, load_options={"image": "host"}, spec={"toolset": "cli"})
    async with preload(file, plan) as gym, gym.open("train", 0) as episode:
        await episode.call("bash", {"command": "echo 42 > /app/out.txt"})
        assert (await episode.call("submit_solution", {})).reward == 1


def test_an_installed_sdk_is_not_used_and_is_left_alone_by_other_files(written, tmp_path):
    write_files(tmp_path, {"site/openreward/__init__.py": "IS_REAL = True", "plain.py": "import json"})
    program = f"""import openreward, pathlib, sys
from gymwright import load
from gymwright.authoring.importing import import_file
import_file(pathlib.Path("{tmp_path}/plain.py"))
assert sys.modules["openreward"] is openreward
print(load("{written(CLI)}").info.name)"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path / "site", capture_output=True, text=True
    )
    assert done.stdout == "chore\n", done.stderr
