"""The Python in the manual runs, and its reference is whole. tests/scale runs its commands."""

import importlib
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from gymwright import GroupCandidate, Message, TextBlock, load
from gymwright.cli import COMMANDS, app_for
from gymwright.runs import Store
from gymwright.tasks.scaffold import new_task
from gymwright.testing import check_gym
from tests.support.commands import run
from tests.support.engine import IMAGE
from tests.support.judges import verdict
from tests.support.manual import PAGES, ROOT, blocks, commands, save_files
from tests.support.tasks import outcome_of, reference_of, write_files, write_task
from tests.support.tiny import call, save_tiny_model


@pytest.fixture
def code_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_files


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.torch] if page == "docs/training.md" else [])
        for page in PAGES
        if page != "README.md" and blocks(page, "python")
    ],
)
def test_a_pages_examples_and_their_assertions(code_of, sandboxed, page):
    script = code_of(page)
    assert script or list(Path().glob("*.py"))
    exec(script, {})


@pytest.mark.parametrize(("page", "file"), [("README.md", "sums.py"), ("docs/environments.md", "shop.py")])
async def test_the_manuals_environments_conform(code_of, page, file):
    code_of(page)
    assert len(await check_gym(load(file))) == (file == "sums.py")  # which has no reference


async def test_the_manuals_group_is_scored(code_of, judge):
    code_of("docs/judges.md")
    judge.otherwise = verdict("tie")
    group = [GroupCandidate(messages=[Message(role="assistant", blocks=[TextBlock(text=t)])]) for t in "ab"]
    async with load("slogans.py") as gym, gym.open("train", 0) as episode:
        assert [score.reward for score in await episode.score_group(group)] == [0.5, 0.5]


def test_the_manuals_rubric_in_toml_loads(tmp_path):
    [settings] = blocks("docs/rubrics.md", "toml")
    task = write_task(
        tmp_path / "task", settings, files={"tests/cases.json": '[{"args": [[]], "returns": 0}]'}
    )
    assert load(task).info.grades_at_end


async def test_the_manuals_settings_are_all_known_and_play(tmp_path, sandboxed, caplog):
    [settings] = blocks("docs/tasks.md", "toml")
    test = """echo '{"correct": 1, "tidy": 1}' > /logs/verifier/reward.json"""
    assert (await reference_of(write_task(tmp_path, settings, test=test), image="host")).reward == 1
    assert not caplog.text


async def test_the_manuals_service_task(tmp_path, with_engine):
    text = (ROOT / "docs/services.md").read_text()
    files = dict(re.findall(r"```\w+\n(?:#|<!--) web/(\S+).*\n((?s:.*?))```", text))
    assert len(files) == 4
    task = write_files(
        tmp_path, files | {"environment/Dockerfile": f"FROM {IMAGE}"}
    )  # which has both packages
    configured = files["solution/solve.sh"].removesuffix("nginx\n")
    assert [(await reference_of(task)).reward, (await outcome_of(task, configured)).reward] == [1, 0]


def test_the_manuals_candidate_is_played(tmp_path, sandboxed):
    new_task(task := tmp_path / "task")
    with (task / "task.toml").open("a") as settings:
        settings.writelines(blocks("docs/audit.md", "toml"))
    report = run("audit", task, "--only", "listed_candidates")
    assert (
        report.returncode == 0 and "listed_candidates" in report.stdout.partition("Passed")[2].split("\n")[0]
    )


@pytest.mark.torch
def test_the_readme_trains_on_its_short_environment(code_of, serve):
    script = code_of("README.md")
    assert len(Path("sums.py").read_text().splitlines()) < 20
    config = save_tiny_model("tiny", [call("answer", total=total) for total in range(19)])
    del config["max_tool_calling_iterations"]
    config |= {
        "max_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "output_dir": "out",
        "max_completion_length": 9,
    }
    for written, here in {
        "http://127.0.0.1:8000": serve(load("sums.py")),
        "Qwen/Qwen3-4B": "tiny",
        "GRPOConfig(": "GRPOConfig(**config, ",
        "\nGRPOTrainer(": "\nresult = GRPOTrainer(",
    }.items():
        assert written in script
        script = script.replace(written, here)
    exec(script, names := {"config": config})
    names["spec"].close()
    assert names["result"].global_step == 1


@pytest.mark.torch
@pytest.mark.parametrize("with_harness", [False, True])
def test_the_complete_trainer_script_runs(code_of, capsys, with_harness):
    """Only its model is replaced, and its pieces as the section on the harness says."""
    code_of("docs/training.md")
    script = Path("train_reviews.py").read_text()
    config = save_tiny_model("tiny", [call("left"), call("right")])
    changes = {
        "HuggingFaceTB/SmolLM2-360M-Instruct": "tiny",
        "tokenizer.chat_template = ": "",
        "GRPOConfig(": f"GRPOConfig(generation_kwargs={config['generation_kwargs']},",
    }
    if with_harness:
        changes |= {
            "import OpenRewardSpec": "import Harnessed, OpenRewardSpec",
            "    trainer = ": "    harnessed = Harnessed(train, max_turns=1)\n    trainer = ",
            "max_completion_length=48": "max_completion_length=600",
            "=train.train_dataset": "=harnessed.train_dataset",
            "=test.train_dataset": "=Dataset.from_list(Harnessed.rows_of(test))",
            "environment_factory=train.environment_factory": "rollout_func=harnessed.rollout_func",
            "=train.reward_funcs": "=harnessed.reward_funcs",
        }
    for written, here in changes.items():
        assert written in script
        script = script.replace(written, here)
    exec(f"from datasets import Dataset\n{script}", {})
    assert 0 <= float(re.search(r"Held-out reward: (.*)", capsys.readouterr().out)[1]) <= 1
    assert Path("reviews-model/adapter_model.safetensors").exists()
    with Store(".gymwright") as store:
        assert len(store.rows(store.run("last"))) >= 8


def test_links_lead_somewhere():
    for page in [*map(ROOT.joinpath, PAGES), ROOT / "CHANGELOG.md", *ROOT.glob("recipes/*/README.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text()
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, path, anchor)


def test_the_readme_leads_to_every_page():
    assert set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text())) == set(PAGES) - {
        "README.md"
    }


def test_every_command_in_the_manual_is_accepted():
    """Also those that need a GPU or a cluster to run."""
    lines = [
        line for page in PAGES for line in [*commands(page), *"".join(blocks(page, "console")).splitlines()]
    ]
    found = [match[1] for line in lines if (match := re.search(r"(?:^|-m |\$ )gymwright (.*)", line))]
    assert len(found) > 30
    for name, *arguments in map(shlex.split, found):
        get_command(app_for(name)).commands[name].make_context(name, arguments)


def test_the_reference_has_every_command_and_package():
    text = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"^\| \[`(\w+)`\]", text, re.MULTILINE)) == set(COMMANDS)
    rows = re.findall(r"^\| `(gymwright[\w.]*)` \|.*\|(.*)\|$", text, re.MULTILINE)
    for package, names in rows:
        if package != "gymwright.tinker":  # it needs its trainer, so tests/trainers imports its one name
            assert set(re.findall(r"`(\w+)`", names)) <= set(importlib.import_module(package).__all__)
    files = [file for file in ROOT.glob("src/**/*.py") if "\n__all__ = " in file.read_text()]
    public = {".".join(file.relative_to(ROOT / "src").with_suffix("").parts) for file in files}
    assert {package for package, _ in rows} == {name.removesuffix(".__init__") for name in public}


def test_the_architecture_page_has_the_layers_that_are_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    _, *layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]  # the first is __main__
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert [set(re.findall(r"`(\w+)", row)) for row in rows] == [set(layer.split(" | ")) for layer in layers]
