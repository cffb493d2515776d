"""The Python in the manual runs. A block that opens with `# name.py` is saved as that file."""

import re
from pathlib import Path

import pytest

from gymwright import GroupCandidate, Message, TextBlock, load
from gymwright.testing import check_gym
from tests.support.judges import verdict
from tests.support.tasks import write_task
from tests.support.tiny import call, save_tiny_model

ROOT = Path(__file__).parents[1]


@pytest.fixture
def code_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(page):
        scripts = []
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if file := re.match(r"# (\w+\.py)\n", block):
                Path(file[1]).write_text(block)
            else:
                scripts.append(block)
        assert scripts or list(Path().glob("*.py"))
        return "\n".join(scripts)

    return read


@pytest.mark.parametrize(
    "page",
    ["environments", "rubrics", "verifiers", "data-files", "sandboxes", "evaluating", "training", "audit"],
)
def test_a_pages_examples_and_their_assertions(code_of, sandboxed, page):
    exec(code_of(f"docs/{page}.md"), {})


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
    [settings] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/rubrics.md").read_text(), re.DOTALL)
    task = write_task(
        tmp_path / "task", settings, files={"tests/cases.json": '[{"args": [[]], "returns": 0}]'}
    )
    assert load(task).info.grades_at_end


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


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
