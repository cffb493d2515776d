"""Rows are recognised by their columns, in any file, and their logs are judged as their publishers judge."""

import csv
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from gymwright import GymwrightError, load
from gymwright.grading.control import NoVerdict
from gymwright.tasks.repair.formats import read_instance
from gymwright.tasks.repair.rows import open_rows
from gymwright.tasks.repair.verdicts import score_log
from tests.support.repositories import STATS, with_a_fix
from tests.support.rows import MODULE, rows_of, save
from tests.support.tasks import outcome_of

pytestmark = pytest.mark.usefixtures("sandboxed")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return rows_of(with_a_fix(tmp_path_factory.mktemp("stats")))


def as_csv(path, rows):
    with path.open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0], delimiter=";")).writeheader()
        writer.writerows(rows)


WRITERS = {
    "lines.jsonl": lambda path, rows: save(path, *rows),
    "marked.jsonl": lambda path, rows: path.write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig"),
    "returns.jsonl": lambda path, rows: path.write_text("\r".join(map(json.dumps, rows))),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"data": rows})),
    "lower.jsonl": lambda path, rows: save(path, *({key.lower(): row[key] for key in row} for row in rows)),
    "sheet.csv": as_csv,
    "groups.parquet": lambda path, rows: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), path, 23
    ),
}


@pytest.mark.parametrize("name", WRITERS)
async def test_every_kind_of_file_gives_the_same_rows(tmp_path, rows, name):
    many = [rows["SWE-bench"] | {"instance_id": f"stats-{number}"} for number in range(50)]
    WRITERS[name](path := tmp_path / name, many)
    async with pickle.loads(pickle.dumps(load(path))) as gym:
        assert await gym.num_tasks("train") == 50
        assert await gym.task("train", 41) == {"split": "train", "row": 41, "name": "stats-41"}
    last = open_rows(path).row(41)
    assert last["instance_id"] == "stats-41" and last["patch"].strip() == many[0]["patch"].strip()


async def test_a_hub_set_keeps_its_splits(tmp_path, rows):
    save(tmp_path / "train.jsonl", rows["SWE-Gym"])
    save(tmp_path / "test.jsonl", rows["SWE-Gym"], rows["SWE-Gym"] | {"instance_id": "other"})
    async with load(f"hf:{tmp_path}") as gym:
        assert [split.name for split in await gym.splits()] == ["train", "test"]
        assert (await gym.task("test", 1))["name"] == "other"


async def test_a_file_that_changes_is_not_misread(tmp_path, rows):
    opened = open_rows(path := save(tmp_path / "rows.jsonl", rows["SWE-Gym"]))
    save(path, rows["SWE-smith"])
    with pytest.raises(GymwrightError, match="has changed"):
        opened.row(0)


async def test_rows_are_questions_only_on_request(tmp_path, rows):
    path = save(tmp_path / "rows.jsonl", rows["SWE-Gym"])
    (tmp_path / "own.py").write_text("def check(reply, row): return 1")
    async with load(f"{path}#question=problem_statement,verifier={tmp_path}/own.py:check") as gym:
        assert "question" in await gym.task("train", 0)
    with pytest.raises(GymwrightError, match="no setting 'tolerance'"):
        load(f"{path}#tolerance=1")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS is empty"),
        ({"PASS_TO_PASS": "[oops"}, "not a JSON list"),
        ({"base_commit": None}, "base_commit is missing"),
        ({"base_commit": "--upload-pack=x"}, "is not a commit's id"),
        ({"install_config": {"test_cmd": "x", "log_parser": "parse_log_ocaml"}}, "parse_log_ocaml is not in"),
        (
            {"install_config": {"test_cmd": "x", "log_parser": "parse_log_jq"}, "language": "c"},
            "only a Python",
        ),
        ({}, "has no clone of acme/stats"),
    ],
)
async def test_a_row_that_cannot_be_played_is_named_and_gives_no_reward(tmp_path, rows, change, said):
    outcome = await outcome_of(f"{save(tmp_path / 'rows.jsonl', rows['SWE-Gym'] | change)}#repos={tmp_path}")
    assert "acme__stats-1" in outcome.reason and said in outcome.reason


async def instance_of(row, parsers=None):
    return await read_instance("sympy__sympy-1", {key.lower(): value for key, value in row.items()}, parsers)


async def test_swebench_says_how_its_own_projects_are_tested(rows):
    sympy = await instance_of(rows["SWE-Gym"] | {"repo": "sympy/sympy", "version": "1.1"})
    assert sympy.command.endswith(f"bin/test -C --verbose {MODULE}") and "\n" not in sympy.command
    assert sympy.image == "swebench/sweb.eval.x86_64.sympy_1776_sympy-1" and sympy.python == "3.9"
    assert sympy.expected.parser == ("swebench", "parse_log_sympy")
    assert (await instance_of(rows["SWE-bench"])).command == f"python -m pytest -rA {MODULE}"


async def test_a_project_that_is_tested_as_an_installed_copy_is_installed_again(rows):
    old, new = [
        await instance_of(rows["SWE-Gym"] | {"repo": "django/django", "version": each})
        for each in ("2.2", "4.0")
    ]
    assert "python setup.py install\n" in old.command and "install" not in new.command


async def test_r2e_gym_may_have_no_record_of_its_run(rows):
    nulls = dict.fromkeys(["test_file_names", "test_file_codes", "new_commit_res_stdout"])
    assert (await instance_of(rows["R2E-Gym"] | {"execution_result_content": nulls})).python is None


async def test_r2e_gyms_fix_is_rebuilt_with_its_new_and_empty_files(tmp_path, rows):
    (repository := with_a_fix(tmp_path)).git("checkout", "--quiet", "HEAD^")
    (tmp_path / "fix.patch").write_text((await instance_of(rows["R2E-Gym"])).fix)
    repository.git("apply", "--recount", "fix.patch")
    assert (tmp_path / "py.typed").exists() and (tmp_path / "stats.py").read_text() == STATS
    assert (tmp_path / "NEWS").read_text() == "Fixed."


def log_of(**statuses):
    usual = dict.fromkeys(["test_half", "test_quarter", "test_whole", "test_spread"], "PASSED")
    lines = [f"{status} {MODULE}::{name}" for name, status in (usual | statuses).items() if status]
    return "\n".join(["== short test summary info ==", *lines])


@pytest.mark.parametrize(
    ("statuses", "exit_code", "rewards"),
    [
        ({}, 0, (1, 1, 1)),
        ({"test_half": "FAILED"}, 1, (0, 0, 0)),
        ({"test_whole": None}, 0, (0, 0, 0)),
        ({"test_half": "SKIPPED"}, 0, (0, 0, 0)),
        ({"test_half": "XFAIL"}, 0, (1, 0, 0)),
        ({"test_whole": "SKIPPED"}, 0, (1, 0, 0)),
        ({"test_unlisted": "FAILED"}, 1, (1, 1, 0)),
        ({"test_of_the_agents": "PASSED"}, 0, (1, 1, 0)),
        ({}, 1, (0, 0, 0)),
    ],
)
async def test_each_publisher_has_its_own_rule(rows, statuses, exit_code, rewards):
    instances = [await instance_of(rows[name]) for name in ("SWE-bench", "SWE-rebench-V2", "R2E-Gym")]
    scores = [await score_log(each.expected, log_of(**statuses), exit_code) for each in instances]
    assert tuple(score.reward for score in scores) == rewards


async def test_a_log_that_crashes_its_parser_is_left_to_the_control(rows):
    instance = await instance_of(rows["SWE-Gym"] | {"log_parser": "parse_log_seaborn"})
    with pytest.raises(NoVerdict, match="IndexError"):
        await score_log(instance.expected, "FAILED\n", 1)
