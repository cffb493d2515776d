"""A project's world is built with uv, as of its commit's date."""

import sys
import tomllib
from dataclasses import replace
from datetime import date

import pytest

from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.interpreters import uv_program
from gymwright.tasks.repair.project import installed, resolve
from gymwright.tasks.repair.requirements import first_day_of, pythons_for, requirements_of
from tests.support.commands import run
from tests.support.repositories import BUGGY_STATS, NEW_TESTS, OLD_TESTS, STATS, Repository
from tests.support.tasks import play, write_files

PYTHON = f"3.{sys.version_info.minor}"
PYPROJECT = f"""[build-system]
requires = ["setuptools", "setuptools-scm"]

[project]
name = "stats"
dynamic = ["version"]
requires-python = "=={PYTHON}.*"
dependencies = ["inflection"]

[dependency-groups]
dev = ["sortedcontainers", "sphinx"]

[tool.setuptools_scm]
write_to = "src/stats/_version.py"
"""


@pytest.mark.install
async def test_a_commit_gets_its_install_step_and_the_dependencies_of_its_day(tmp_path, sandboxed):
    repository = Repository(tmp_path / "repo", day := f"{2012 + sys.version_info.minor}-02-01")
    imports = "import inflection\nfrom stats._version import version\n"

    def state(code, tests):
        return {
            "src/stats/__init__.py": imports + code,
            "tests/test_stats.py": f"import sortedcontainers\n{tests}",
        }

    repository.commit("Begin", {"pyproject.toml": PYPROJECT, **state(BUGGY_STATS, OLD_TESTS)})
    repository.git("tag", "v2.3.0")
    fix = repository.commit("Keep the mean's fraction", state(STATS, NEW_TESTS))
    done = run("new", "task", "--from-commit", "repo", fix, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    project = tomllib.loads((tmp_path / "task/task.toml").read_text())["gymwright"]["project"]
    pins = dict(each.split("==") for each in project["requirements"])
    assert (project["python"], project["as_of"]) == (PYTHON, day)
    assert {"inflection", "sortedcontainers"} < pins.keys() and "sphinx" not in pins
    assert int(pins["pytest"].partition(".")[0]) < pytest.version_tuple[0]
    look = "cd /; env -u PYTHONPATH python -c 'import stats; print(stats.version, stats.__file__)'"
    outcome, seen = await play(tmp_path / "task", look, "sed -i s,//,/, src/stats/__init__.py")
    assert outcome.reward == 1 and seen[0] == "2.3.1.dev1 /app/src/stats/__init__.py"
    with pytest.raises(ModuleNotFoundError):
        __import__("inflection")


@pytest.mark.install
async def test_a_back_end_that_cannot_install_in_place_leaves_no_copy(tmp_path, sandboxed):
    pyproject = """[build-system]
requires = ["flit_core >=2,<3"]
build-backend = "flit_core.buildapi"

[tool.flit.metadata]
module = "stats"
author = "test"
"""
    repository, top = Repository(tmp_path / "repo"), '"Statistics."\n__version__ = "1.0"\n'
    files = {"pyproject.toml": pyproject, "stats.py": top + BUGGY_STATS, "test_stats.py": OLD_TESTS}
    repository.commit("Begin", files)
    fix = repository.commit("Keep the mean's fraction", {"stats.py": top + STATS, "test_stats.py": NEW_TESTS})
    done = run("new", "task", "--from-commit", "repo", fix, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    look = "import importlib.metadata as m, stats; print(m.version('stats'), stats.__file__)"
    _, seen = await play(tmp_path / "task", f'python -I -c "{look}"')
    assert seen == ["1.0 /app/stats.py"]


@pytest.mark.parametrize(
    "files",
    [
        {"requirements/test.txt": "PyYAML==3.1  # why\npytest-mock\nflake8\n-r base.txt"},
        {"tox.ini": "[testenv]\ndeps =\n  pyyaml\n  pytest-mock\n  pytest-randomly\n  extra: numpy"},
        {"setup.py": "setup(keywords=['numpy'], tests_require=['pyyaml', 'pytest-mock'])"},
        {"pyproject.toml": "[tool.poetry.group.dev.dependencies]\npyyaml = '*'\npytest-mock = {}"},
    ],
)
def test_only_what_is_declared_and_used_is_installed(tmp_path, files):
    write_files(tmp_path, files | {"test_it.py": "import yaml, os\nimport numpy\ndef test(mocker): pass"})
    assert {each.lower() for each in requirements_of(tmp_path, [])} == {"pyyaml", "pytest-mock"}


@pytest.mark.parametrize(
    ("allowed", "year", "first"),
    [("", 2015, "3.8"), ("", 2024, "3.11"), (">=3.12", 2024, "3.12"), ("<3.10", 2024, "3.9")],
)
def test_the_python_is_the_usual_one_of_the_day_that_the_project_allows(tmp_path, allowed, year, first):
    write_files(tmp_path, {"setup.py": f"setup(python_requires='{allowed}')"})
    assert pythons_for(tmp_path, date(year, 6, 1))[0] == first


@pytest.mark.install
def test_uv_is_downloaded_into_the_cache_if_this_environment_lacks_it(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    assert uv_program() == str(tmp_path / "cache/gymwright/uv/bin/uv")


@pytest.mark.install
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the older setuptools does not run there")
async def test_a_project_that_the_tools_of_its_day_refuse_gets_older_ones(tmp_path, sandboxed):
    setup = "import setuptools; setuptools.setup(name='stats', python_requires='>=3.7.*')"
    image = Image(files=write_files(tmp_path / "tree", {"setup.py": setup, "stats.py": STATS}))
    project = await resolve(get_backend(), image, date(2023, 6, 1), "1.0", python=PYTHON)
    assert project.as_of == date(2023, 6, 1) and project.requirements


@pytest.mark.install
async def test_only_a_package_whose_old_releases_are_gone_is_newer_than_the_commit(tmp_path, sandboxed):
    image = Image(files=write_files(tmp_path / "tree", {"stats.py": STATS}))
    day = first_day_of(PYTHON)
    project = await resolve(get_backend(), image, day, "1.0", ["annotated-doc"], PYTHON)  # first out in 2025
    await installed(get_backend(), replace(image, python=PYTHON), project)
    pins = dict(each.split("==") for each in project.requirements)
    assert "annotated-doc" in pins and int(pins["pytest"].partition(".")[0]) < pytest.version_tuple[0]
