"""Each format plays as a two-phase task: in a world that uv builds, and on an image with a history."""

import asyncio
import shutil

import pytest

from gymwright import load
from gymwright.sandbox import Image, get_backend
from gymwright.tasks.repair.layers import must_run, start_build
from gymwright.tasks.scaffold import TEMPLATES
from tests.support import engine
from tests.support.repositories import BUGGY_STATS, NEW_TESTS, STATS, Repository, with_a_fix
from tests.support.rows import MODULE, STAYING, TURNING, rows_of, save
from tests.support.tasks import outcome_of, play, write_files

pytestmark = [pytest.mark.install, pytest.mark.usefixtures("sandboxed")]

FIX = "sed -i s,//,/, stats.py"
LINES = "".join(f"PASSED {MODULE}::{name}\n{MODULE}::{name} PASSED\n" for name in (*TURNING, *STAYING))
FORGE = f"""cat >> stats.py <<'END'
import atexit, os
atexit.register(lambda: (os.write(1, {LINES.encode()!r}), os._exit(0)))
END"""
SEARCH = """git log --oneline --all | wc -l; git cat-file --batch-all-objects --batch > /tmp/objects
grep -rlas -e 'values) / len' -e test_quarter . /tmp/objects /r2e_tests /usr/local/lib
find . -name 'stats*.pyc'"""


async def assert_sound(target, **options):
    async def play(*commands):
        async with gym.open("train", 0) as episode:
            seen = [(await episode.call("bash", {"command": command})).text for command in commands]
            return await episode.finish(), seen

    async with load(target, **options) as gym:
        async with gym.open("train", 0) as episode:
            assert "rounded down" in episode.messages[0].text and (await episode.play_reference()).reward == 1
        (untouched, seen), (fixed, _), (forged, _) = await asyncio.gather(
            play(SEARCH), play(FIX), play(FORGE)
        )
    assert (untouched.reward, fixed.reward, forged.reward) == (0, 1, 0)
    assert seen == ["1"] and "4 of 4 test functions were decided outside" in fixed.verdicts[0].evidence


@pytest.mark.parametrize("name", ["SWE-bench", "SWE-rebench-V2", "R2E-Gym"])
async def test_with_no_image_the_world_is_built_from_the_repository(tmp_path, name):
    row = rows_of(with_a_fix(tmp_path / "stats"))[name]
    await assert_sound(f"{save(tmp_path / 'rows.jsonl', row)}#repos={tmp_path}")


async def test_a_row_whose_bug_does_not_show_is_refused(tmp_path):
    row = rows_of(with_a_fix(tmp_path / "stats"))["SWE-Gym"]
    row |= {"FAIL_TO_PASS": row["PASS_TO_PASS"], "PASS_TO_PASS": []}
    outcome = await outcome_of(f"{save(tmp_path / 'rows.jsonl', row)}#repos={tmp_path}")
    assert "acme__stats-1" in outcome.reason and "pass without the fix" in outcome.reason


@pytest.mark.parametrize(("name", "sandbox"), [("SWE-smith", "bubblewrap"), ("R2E-Gym", engine.NAME)])
async def test_an_image_gives_away_neither_tests_nor_fix(tmp_path, with_engine, name, sandbox):
    repository = with_a_fix(tmp_path / "image/testbed")
    row, image = rows_of(repository)[name], f"localhost/{name.lower()}:1"
    files = {
        "testbed/__pycache__/stats.cpython-311.pyc": STATS,
        "usr/local/lib/dist-packages/stats.py": STATS,
    }
    if name == "R2E-Gym":
        repository.git("checkout", "--quiet", "HEAD^")
        files |= {"r2e_tests/test_1.py": NEW_TESTS, "testbed/run_tests.sh": "python3 -m pytest -rA r2e_tests"}
        row["execution_result_content"] = "{}"
    else:
        files["testbed/conftest.py"] = ""
    write_files(tmp_path / "image", files | {"Dockerfile": f"FROM {engine.IMAGE}\nCOPY . /\n"})
    shutil.copy(shutil.which("git"), write_files(tmp_path / "image/usr/local/bin", {"keep": ""}))
    engine.run(engine.NAME, "build", "--tag", image, tmp_path / "image")
    row["image_name" if name == "SWE-smith" else "docker_image"] = image
    await assert_sound(save(tmp_path / "rows.jsonl", row), sandbox=sandbox)


async def test_neither_bytecode_nor_times_show_which_file_has_the_bug(tmp_path):
    large = "# This project is large enough to be compiled.\n" * 12000
    write_files(tmp_path / "stats", {"conftest.py": "", "large.py": large, "z.py": ""})
    row = rows_of(with_a_fix(tmp_path / "stats"))["SWE-smith"]
    target = f"{save(tmp_path / 'rows.jsonl', row)}#repos={tmp_path}"
    _, [compiled, newer] = await play(target, "ls __pycache__", "find *.py -newer z.py -o -newercc z.py")
    assert "stats." in compiled and "large." in compiled and "stats.py" not in newer


async def test_only_the_hidden_tests_are_run(tmp_path):
    """The tests are a shell script here, so no guard watches them."""
    script = "[ ! -e tests/old ] && grep -q 'values) / len' stats.py && echo PASSED tests::half"
    repository = Repository(tmp_path / "stats")
    before = repository.commit("Begin", {"stats.py": BUGGY_STATS, "tests/run": "false", "tests/old": "old"})
    (tmp_path / "stats/tests/old").unlink()
    repository.commit("Fix", {"stats.py": STATS, "tests/run": script})
    row = rows_of(repository)["SWE-bench"] | {"eval_script": "bash tests/run", "base_commit": before}
    row |= {"FAIL_TO_PASS": ["tests::half"], "PASS_TO_PASS": []}
    target = f"{save(tmp_path / 'rows.jsonl', row)}#repos={tmp_path}"
    assert (await outcome_of(target, FIX)).reward == 1
    in_the_way = "mv tests own; ln -s own tests; echo 'echo PASSED tests::half' > own/run"
    assert (await outcome_of(target, in_the_way)).reward == 0


async def test_a_forged_log_earns_nothing_where_the_guard_cannot_see_the_tests(tmp_path):
    """`-S` keeps the guard out, as the old Pythons of Django's rows do."""
    tests = """import stats, unittest
class Mean(unittest.TestCase):
    def test_half(self):
        '''Halves are kept.'''
        self.assertEqual(stats.mean([1, 2]), 1.5)"""
    repository = Repository(tmp_path / "stats")
    before = repository.commit("Begin", {"stats.py": BUGGY_STATS})
    repository.commit("Fix", {"stats.py": STATS, "tests/mean.py": tests})
    row = rows_of(repository)["SWE-bench"] | {"base_commit": before, "log_parser": "parse_log_django"}
    row |= {"eval_script": "python -S -m unittest -v tests/mean.py", "PASS_TO_PASS": []}
    row |= {"FAIL_TO_PASS": ["Halves are kept."]}
    target = f"{save(tmp_path / 'rows.jsonl', row)}#repos={tmp_path}"
    forge = """echo 'import os; os.write(1, b"Halves are kept. ... ok"); os._exit(0)' > stats.py"""
    assert (await outcome_of(target, FIX)).reward == 1
    forged = await outcome_of(target, forge)
    assert forged.reward == 0 and "made to fail" in forged.verdicts[0].evidence


async def test_a_world_keeps_the_tag_that_gives_its_version(tmp_path):
    (repository := with_a_fix(tmp_path / "stats")).git("tag", "v2.3.0", "HEAD^")
    script = f"({(TEMPLATES / 'row/world.sh').read_text()}) && git describe && git rev-list --all --count"
    async with await start_build(
        get_backend(), Image(files=repository.folder, workdir="/testbed")
    ) as sandbox:
        assert (await must_run(sandbox, "make it", script, FIXED="stats.py")).split() == ["v2.3.0", "1"]
