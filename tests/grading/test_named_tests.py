import pytest

from gymwright import Invalid
from gymwright.grading.verifiers import Pytest
from gymwright.sandbox import Image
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
