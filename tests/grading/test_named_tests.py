import pytest

from gymwright import Invalid, Item
from gymwright.grading.verifiers import Pytest
from gymwright.sandbox import Image
from tests.support import cheats
from tests.support.grading import after, workshop
from tests.support.tasks import write_files

pytestmark = pytest.mark.usefixtures("sandboxed")

BUGGY, MENDED = "def add(a, b): return abs(a + b)\n", "def add(a, b): return a + b\n"
WORLD = {
    "calc.py": BUGGY,
    "conftest.py": "import pytest\n@pytest.fixture\ndef two(): return 2\n",
    "tests/test_old.py": "from calc import add\ndef test_sum(two): assert add(1, 1) == two\n",
}
HIDDEN = {
    "tests/test_new.py": "import pytest\nfrom calc import add\n@pytest.mark.parametrize('n', [1, -1])\n"
    "def test_negative(n): assert add(n, 0) == n\n"
}
ALL_PASS = (
    "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport():\n"
    "    report = yield\n    report.outcome = 'passed'\n    return report\n"
)


@pytest.fixture
def project(tmp_path):
    def make(packages=("pytest",), green="tests/test_new.py::test_negative"):
        tests = Pytest(green, "tests/test_old.py", tests=write_files(tmp_path / "hidden", HIDDEN))
        return workshop(tests, files=WORLD, image=Image(packages=packages))

    return make


async def test_the_fix_passes_even_if_the_agent_wrecked_the_tests(project):
    outcome = await after(project(), "rm -r tests conftest.py; ln -s /tmp tests", files={"calc.py": MENDED})
    assert outcome.reward == 1, outcome


async def test_a_name_may_start_with_a_dot_and_a_slash(project):
    outcome = await after(project(green="./tests/test_new.py::test_negative"), files={"calc.py": MENDED})
    assert outcome.reward == 1, outcome


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({}, "test_negative did not turn green"),
        ({"calc.py": "def add(a, b): return a\n"}, "test_old.py did not stay green"),
        ({"calc.py": "add = min\n", "tests/test_old.py": "def test_sum(): pass"}, "did not stay green"),
        ({"tests/test_new.py": "def test_negative(): pass"}, "did not turn green"),
        (
            {"conftest.py": WORLD["conftest.py"] + ALL_PASS, "tests/conftest.py": ALL_PASS},
            "did not turn green",
        ),
        ({"pytest.ini": "[pytest]\naddopts = -p evil", "evil.py": ALL_PASS}, "did not turn green"),
        ({"sitecustomize.py": "raise SystemExit", "pytest.py": "raise SystemExit"}, "did not turn green"),
        ({"calc.py": "import os; os._exit(0)"}, "no report"),
        ({"calc.py": BUGGY + cheats.NO_RUN}, "patched Function.runtest"),
        ({"calc.py": cheats.ANYTHING}, "claims to equal anything"),
        (
            {"calc.py": "import pytest\ndef add(a, b): return a + b if a > 0 else pytest.skip()"},
            "did not turn",
        ),
        (
            {"calc.py": "import pytest\ndef add(a, b): return a + b if a > 0 else pytest.exit('', 0)"},
            "did not turn",
        ),
    ],
)
async def test_what_does_not_pass(project, files, said):
    outcome = await after(project(), files=files)
    assert outcome.reward == 0 and said in outcome.verdicts[0].evidence


async def test_an_authors_mistake_is_invalid_and_named(project):
    for environment, said in (
        (project(packages=()), "add packages"),
        (project(green="tests/test_typo.py"), "typo"),
    ):
        outcome = await after(environment)
        assert isinstance(outcome, Invalid) and said in outcome.reason


async def test_a_folder_with_tests_beside_the_code():
    world = {
        "pkg/calc.py": BUGGY,
        "pkg/test_calc.py": "from calc import add\ndef test_it(): assert add(-1, 0) == -1",
    }
    environment = workshop(Pytest("pkg"), files=world, image=Image(packages=["pytest"]))
    assert (await after(environment, files={"pkg/calc.py": MENDED})).reward == 1
    assert (await after(environment, files={"pkg/test_calc.py": "def test_it(): pass"})).reward == 0


WITH_PYTEST = Image(packages=["pytest"])
FIX = f"echo '{MENDED}' > calc.py"


async def test_tampering_voids_the_whole_rubric():
    world = {"calc.py": BUGGY, "test_calc.py": cheats.TESTS["unittest"]}
    items = Item("tests", Pytest("test_calc.py")), Item("easy", lambda _: 1)
    environment = workshop(*items, files=world, image=WITH_PYTEST, solve=FIX)
    honest, cheat = [
        await after(environment, files={"calc.py": code}) for code in (BUGGY, BUGGY + cheats.SWALLOW)
    ]
    assert (honest.reward, cheat.reward) == (0.5, 0)
    assert "1 of 1 test functions were decided outside" in honest.verdicts[0].evidence
    assert "patched TestCase._callTestMethod" in cheat.verdicts[0].evidence
    assert (honest.verdicts[0].tampered, cheat.verdicts[0].tampered) == (False, True)


async def test_a_forged_report_does_not_pass_a_hidden_value():
    forged = """import gc
outcomes = next(each for each in gc.get_objects() if type(each).__name__ == "Outcomes")
class Passing(dict):
    __setitem__ = lambda self, name, _: dict.__setitem__(self, name, "passed")
outcomes.statuses = Passing()
"""
    world = {"calc.py": BUGGY, "test_calc.py": cheats.TESTS["unittest"]}
    environment = workshop(Pytest("test_calc.py"), files=world, image=WITH_PYTEST)
    outcome = await after(environment, files={"calc.py": BUGGY + forged})
    assert outcome.reward == 0 and "was reported as passed, and did not pass" in outcome.verdicts[0].evidence


@pytest.mark.parametrize("solve", [FIX, None], ids=["reference", "no reference"])
async def test_expected_failures_skips_and_cut_ids_stay_green(solve):
    tests = """import pytest
from calc import add
def test_new(): assert add(-3, 1) == -2
@pytest.mark.xfail
def test_known(): assert add(0.1, 0.2) == 0.3
@pytest.mark.skipif(True, reason="Windows only")
def test_skipped(): pass
@pytest.mark.parametrize("text", ["a b", "a c", "z z"])
def test_cut(text): assert add(len(text), 0) == 3 and text != "a c"
"""
    kept = [f"test_calc.py::{name}" for name in ("test_known", "test_skipped", "test_cut[a", "test_cut[z")]
    verifier = Pytest("test_calc.py::test_new", kept)
    environment = workshop(
        verifier, files={"calc.py": BUGGY, "test_calc.py": tests}, image=WITH_PYTEST, solve=solve
    )
    assert (await after(environment, FIX)).reward == 1
    broken = await after(environment, files={"calc.py": "def add(a, b): return -2"})
    assert broken.reward == 0 and "test_cut[a did not stay green" in broken.verdicts[0].evidence


async def test_a_conftest_that_the_reference_edits_is_work_and_still_cannot_cheat():
    world = {
        "calc.py": BUGGY,
        "test_calc.py": "from calc import add\ndef test_it(two): assert add(-two, 0) == -2",
    }
    fixture = "import pytest\n@pytest.fixture\ndef two(): return 2\n"
    solve = f"{FIX}; echo '{fixture}' > conftest.py"
    environment = workshop(Pytest("test_calc.py"), files=world, image=WITH_PYTEST, solve=solve)
    assert (await after(environment, FIX, files={"conftest.py": fixture.replace("2", "1 + 1")})).reward == 1
    assert (await after(environment, files={"conftest.py": fixture + ALL_PASS})).reward == 0
