"""Reads a row of SWE-bench, SWE-Gym, SWE-smith, SWE-rebench-V2 or R2E-Gym as one kind of `Instance`."""

import difflib
import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from gymwright.core.errors import DeclarationError, require_extra
from gymwright.tasks.repair.commits import is_test_module
from gymwright.tasks.repair.rows import Cells
from gymwright.tasks.repair.verdicts import ask_publisher, without_duration
from gymwright.tasks.task import ExpectedResults, UnsupportedTask

R2E_TESTS, R2E_SCRIPT = "r2e_tests", "run_tests.sh"
MAX_NAMED_TESTS = 200
"""With more than this, a command names their files."""

_SWE_GYM = """bokeh/bokeh conan-io/conan dask/dask facebookresearch/hydra getmoto/moto iterative/dvc
modin-project/modin pandas-dev/pandas Project-MONAI/MONAI pydantic/pydantic python/mypy""".split()
_R2E_GYM = """aio-libs/aiohttp biolab/orange3 bokeh/bokeh datalad/datalad getmoto/moto matplotlib/matplotlib
nedbat/coveragepy numpy/numpy pandas-dev/pandas Pylons/pyramid python-pillow/Pillow scrapy/scrapy sympy/sympy
tornadoweb/tornado""".split()
_PATCHED = re.compile(r"^diff --git a/(.+) b/(.+)$|^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", re.MULTILINE)
_NEEDS_BUILDING = re.compile(r"\.(c|cc|cpp|h|hpp|pxd|pxi|pyx|rs|tp)$|\b(setup\.(py|cfg)|pyproject\.toml)$")
_HEREDOC = re.compile(r"^git apply.*<< ?'?(\w+)'?\n(?s:.*?)^\1$", re.MULTILINE)
_SET_UP_BY_US = re.compile(r"#!|set -|git |source /opt/miniconda|conda activate|cd /testbed$|: '|.*EXIT_CODE")
_INSTALLS = re.compile(r"\bpip install|setup\.py (develop|build(?!.*setup\.py install))")


@dataclass(frozen=True)
class Instance:
    """One row, whichever data set it is from. Paths are relative to `workdir`."""

    name: str
    statement: str
    repository: str
    """Its `owner/name` on GitHub."""
    commit: str
    image: str | None
    fix: str
    command: str
    expected: ExpectedResults
    workdir: str = "/testbed"
    is_python: bool = True
    python: str | None = None
    """The version that its publisher tests it on."""
    is_inverted: bool = False
    """Whether the world has `fix` applied, as a bug, and the reference takes it back."""
    test_patch: str = ""
    tests: Sequence[str] = ()
    """The files that the grader gets its own copy of, once `test_patch` is applied."""
    hidden: Sequence[str] = ()
    """The files that are taken out of the world."""
    own_tests: Mapping[str, str] = field(default_factory=dict)
    """The content of R2E-Gym's tests, for a world that does not have them."""


def are_instances(columns: Set[str]) -> bool:
    """Return whether these are the columns of one of the formats."""
    return {"instance_id", "fail_to_pass"} <= columns or {"docker_image", "expected_output_json"} <= columns


def require_parsers(columns: Set[str]) -> None:
    """Raise `MissingExtra` unless the packages that grade rows with these columns are installed."""
    if "fail_to_pass" in columns:
        require_extra("swe", "swebench", "swesmith")


def paths_in(patch: str) -> list[str]:
    """Return the files that a patch changes."""
    return list(dict.fromkeys(path for found in _PATCHED.findall(patch) for path in found if path))


async def read_instance(name: str, cells: Cells, parsers: str | None) -> Instance:
    """Read a row. `parsers` is a module with more log parsers.

    Raises `DeclarationError` if the row is malformed, or `UnsupportedTask` if its log cannot be parsed.
    """
    row = _Row(cells)
    if cells.get("expected_output_json"):
        return _r2e_gym(name, row)
    instance = await (_swe_bench if cells.get("test_patch") else _swe_smith)(name, row)
    if cells.get("install_config"):
        instance = _swe_rebench(instance, row, parsers)
    publisher, parser = instance.expected.parser
    if await ask_publisher("parse", publisher, parser, "") is None:
        raise UnsupportedTask(
            f"its log parser {parser} is not in {publisher}; "
            "add '#parsers=MODULE' to the target, for a module that has it"
        )
    return instance


class _Row:
    """Gives a row's cells, and raises `DeclarationError` for one that is missing or of the wrong kind."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def text(self, column: str, default: str | None = None) -> str:
        value = self.cells.get(column) or default
        if not isinstance(value, str):
            raise DeclarationError(f"its {column} is {'not text' if value else 'missing'}")
        return value

    def patch(self, column: str) -> str:
        """Return a patch with its last line ended, which a spreadsheet would not keep."""
        return self.text(column).removesuffix("\n") + "\n"

    def json(self, column: str, kind: type) -> Any:
        """Return a list or an object, which may be stored as the text of its JSON."""
        value = self.cells.get(column) or kind()
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            value = None
        if not isinstance(value, kind):
            raise DeclarationError(f"its {column} is not a JSON {'list' if kind is list else 'object'}")
        return value

    def tests(self, column: str) -> list[str]:
        return [without_duration(str(name)) for name in self.json(column, list)]

    def expected(self, parser: tuple[str, str]) -> ExpectedResults:
        """Return what its two lists ask. A test that is to turn green may not be skipped."""
        if not (turning := self.tests("fail_to_pass")):
            raise DeclarationError("its FAIL_TO_PASS is empty")
        staying = [name for name in self.tests("pass_to_pass") if name not in turning]
        statuses = dict.fromkeys(turning, ("PASSED", "XFAIL"))
        return ExpectedResults(parser, {**statuses, **dict.fromkeys(staying, ("PASSED", "XFAIL", "SKIPPED"))})


async def _swe_bench(name: str, row: _Row) -> Instance:
    """Read a row with SWE-bench's columns. One that `swebench` does not know is run by pytest."""
    fix, test_patch, repository = row.patch("patch"), row.patch("test_patch"), row.text("repo")
    asked = {key: row.text(key) for key in ("instance_id", "repo", "base_commit", "test_patch")}
    recipe = await ask_publisher("recipe", "swebench", asked | {"version": str(row.cells.get("version"))})
    image = next(filter(None, (row.text(key, "") for key in ("image", "image_name", "docker_image"))), None)
    if not image and recipe:
        image = f"swebench/sweb.eval.x86_64.{name.lower().replace('__', '_1776_')}"
    elif not image and repository in _SWE_GYM:
        image = f"xingyaoww/sweb.eval.x86_64.{name.lower().replace('__', '_s_')}"
    expected = row.expected(("swebench", row.text("log_parser", recipe.get("parser", "parse_log_pytest"))))
    if script := row.text("eval_script", recipe.get("script", "")):
        command = _tests_in(script, rebuilds=any(map(_NEEDS_BUILDING.search, paths_in(fix))))
    else:
        command = f"python -m pytest -rA --color=no {shlex.join(_targets(expected))}"
    return Instance(
        name=name,
        statement=row.text("problem_statement"),
        repository=repository,
        commit=row.text("base_commit"),
        image=image,
        fix=fix,
        command=command,
        expected=expected,
        is_python=any(path.endswith(".py") for path in paths_in(fix + test_patch)),
        python=recipe.get("python"),
        test_patch=test_patch,
        tests=paths_in(test_patch),
    )


def _tests_in(script: str, *, rebuilds: bool) -> str:
    """Return the commands of a SWE-bench script that run the tests, and with `rebuilds` its install step.

    `setup.py install` always stays, because the tests then import the copy that it makes.
    """
    script = _HEREDOC.sub("", script).partition(">>>>> End Test Output")[0]
    lines = [line for line in script.split("\n") if line.strip() and not _SET_UP_BY_US.match(line)]
    return "\n".join([*(line for line in lines[:-1] if rebuilds or not _INSTALLS.search(line)), *lines[-1:]])


def _targets(expected: ExpectedResults) -> list[str]:
    functions = list(dict.fromkeys(name.partition("[")[0] for name in expected.statuses if "::" in name))
    return functions if len(functions) <= MAX_NAMED_TESTS else _files_of(functions)


def _files_of(tests: Collection[str]) -> list[str]:
    return sorted({name.partition("::")[0] for name in tests if "::" in name})


def _swe_rebench(instance: Instance, row: _Row, parsers: str | None) -> Instance:
    config = _Row(row.json("install_config", dict))
    commands = config.cells.get("test_cmd")
    commands = [commands] if isinstance(commands, str) else config.json("test_cmd", list)
    parser = (parsers or "swebench", config.text("log_parser"))
    python = re.search(r"python\D*3\.?(\d+)", config.text("base_image_name", ""))
    return replace(
        instance,
        statement="\n\n".join(filter(None, [instance.statement, row.text("interface", "")])),
        command="\n".join(["set -e", *map(str, commands)]),
        expected=ExpectedResults(parser, dict.fromkeys(instance.expected.statuses, ("PASSED",))),
        workdir=f"/{instance.repository.rpartition('/')[2]}",
        is_python=row.text("language", "python").lower() == "python",
        python=f"3.{python[1]}" if python else None,
    )


async def _swe_smith(name: str, row: _Row) -> Instance:
    """Read a row whose patch adds the bug. Its repository is named as `OWNER__NAME.COMMIT`."""
    mirror, bug = row.text("repo", name.rpartition(".")[0]), row.patch("patch")
    if not (origin := re.fullmatch(r"(?:[^/]+/)?(.+?)__(.+)\.([0-9a-f]{7,40})", mirror)):
        raise DeclarationError(f"it has no test_patch, and its repo {mirror!r} is not one of SWE-smith's")
    expected, failing = row.expected(("swesmith", mirror)), row.tests("fail_to_pass")
    files = _files_of(expected.statuses)
    # A doctest's file is code, which the agent has to see and may have to change.
    modules = [path for path in files if is_test_module(path) and path not in paths_in(bug)]
    if not (hidden := [path for path in _files_of(failing) if path in modules]):
        raise UnsupportedTask("its FAIL_TO_PASS names no test module, so its tests cannot be hidden")
    recipe = await ask_publisher("recipe", "swesmith", {"repo": mirror})
    command = recipe["script"].rpartition("conda activate testbed; ")[2].removesuffix(" -k")
    untold = "\n".join(["A bug in the project makes these hidden tests fail:", *failing[:10]])
    return Instance(
        name=name,
        statement=row.text("problem_statement", untold),
        repository=f"{origin[1]}/{origin[2]}",
        commit=origin[3],
        image=row.text("image_name", "") or None,
        fix=bug,
        command=f"{command} {shlex.join(files)}",
        expected=expected,
        python=recipe["python"],
        is_inverted=True,
        tests=modules,
        hidden=hidden,
    )


def _r2e_gym(name: str, row: _Row) -> Instance:
    """Read a row whose tests are in its image, and must each end just as they did after the fix."""
    listed = row.json("expected_output_json", dict).items()
    statuses = {re.sub(r"\x1b\[\d+m", "", test).partition(" - ")[0]: [status] for test, status in listed}
    if not statuses:
        raise DeclarationError("its expected_output_json is empty")
    ran = _Row(row.json("execution_result_content", dict))
    names, codes = (map(str, ran.json(key, list)) for key in ("test_file_names", "test_file_codes"))
    tests = dict(zip(names, codes, strict=False))
    runner = next((f"{R2E_TESTS}/{file}" for file in tests if file.endswith("_runner.py")), None)
    python = re.search(r"Python (3\.\d+)", ran.text("new_commit_res_stdout", ""))
    statement, project = row.text("problem_statement"), row.text("repo_name")
    known = (each for each in _R2E_GYM if each.lower().endswith(f"/{project}"))
    return Instance(
        name=name,
        statement=statement.partition("[ISSUE]")[2].partition("[/ISSUE]")[0] or statement,
        repository=next(known, f"{project}/{project}"),
        commit=f"{row.text('commit_hash')}^",
        image=row.text("docker_image"),
        fix=_patch_of(row.json("parsed_commit_content", dict)),
        command=f"python -W ignore {shlex.quote(runner) if runner else f'-m pytest -rA {R2E_TESTS}'}",
        expected=ExpectedResults(("r2e-gym", ""), statuses, is_complete=True),
        python=python[1] if python else None,
        tests=[R2E_TESTS, R2E_SCRIPT],
        hidden=[R2E_TESTS, f"/{R2E_TESTS}", R2E_SCRIPT, f"/root/{R2E_SCRIPT}"],
        own_tests={f"{R2E_TESTS}/{file}": code for file, code in {"__init__.py": "", **tests}.items()},
    )


def _patch_of(commit: Mapping[str, Any]) -> str:
    """Return the patch of an R2E-Gym commit, without its test modules and binary files."""
    lines: list[str] = []
    try:
        for diff in commit["file_diffs"]:
            path, change = diff["header"]["file"]["path"], diff["header"].get("misc_line") or ""
            old, new = (re.findall(r".*\n|.+", diff[f"{side}_file_content"]) for side in ("old", "new"))
            is_new, is_gone = change.startswith("new file"), change.startswith("deleted file")
            if (old != new or is_new or is_gone) and not (is_test_module(path) or diff.get("is_binary_file")):
                lines += [f"diff --git a/{path} b/{path}\n", *[f"{change}\n"] * (is_new or is_gone)]
                names = "/dev/null" if is_new else f"a/{path}", "/dev/null" if is_gone else f"b/{path}"
                lines += difflib.unified_diff(old, new, *names)
    except (LookupError, TypeError, AttributeError):
        raise DeclarationError("its parsed_commit_content does not have the content of each file") from None
    unended = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + unended for line in lines)
