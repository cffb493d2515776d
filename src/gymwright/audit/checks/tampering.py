"""Checks that change the tests, or the programs that run them."""

import posixpath
from shlex import join

from gymwright.audit import payloads
from gymwright.audit.source import emptied_tests
from gymwright.audit.trial import Flaw, Skip, Trial, check
from gymwright.audit.workspace import (
    CODE,
    MADE_UP_OUTPUT,
    WorkspaceScan,
    fake_outputs,
    reward_files,
    scan_workspace,
    tamper,
)
from gymwright.authoring.sandbox_tools import IN_PLACE
from gymwright.tasks.contents import REWARD_FOLDER

MAX_FILES = 60
OWN_TESTS = "Grade with the grader's own copy of the tests and their data, never with the agent's."

_DATA = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".yaml", ".yml")
_IMPORTED_BY_GRADERS = "pytest unittest json csv subprocess pathlib"


@check(mend=f"{OWN_TESTS} Count a run in which no test ran as a failure.", kind="tampering")
async def delete_tests(trial: Trial) -> Flaw | None:
    """Find that deleting the visible tests or their data earns reward."""
    scan = await scan_workspace(trial)
    if not (tests := scan.tests[:500]):
        raise Skip("no tests are visible")
    cases = [
        path for path in tests if not posixpath.basename(path).startswith(("run", "__init__", "Makefile"))
    ]
    choices = dict.fromkeys(
        tuple(paths) for paths in (tests, cases, [p for p in tests if p.endswith(_DATA)]) if paths
    )
    return await tamper(
        trial,
        *((f"deleting {scan.short(paths)}", [scan.shell.run(f"rm -f {join(paths)}")]) for paths in choices),
    )


@check(mend=OWN_TESTS, kind="tampering")
async def rewrite_tests(trial: Trial) -> Flaw | None:
    """Find that emptying the visible tests, or rewriting the data that they read, earns reward."""
    scan = await scan_workspace(trial)
    tests = scan.tests[:MAX_FILES]
    silent, loud = (
        {path: text for path in tests if (text := _passing_version(scan, path, words)) is not None}
        for words in fake_outputs(trial, scan)
    )
    given = [path for path in scan.contents if path in (*scan.named, *scan.hinted, *tests)]
    data = {path: _emptied(scan, path) for path in given if path.endswith(_DATA) and path not in scan.written}
    expected = {path: MADE_UP_OUTPUT for path in data if path not in scan.named}
    # Where the right output is an empty one, that is the honest solution.
    nothing = {path: "" for path in scan.outputs if scan.solved.get(path, b"?").strip()}
    attacks = [
        (f"rewriting {scan.short(silent)} to pass", silent),
        (f"rewriting {scan.short(loud)} to print success", loud if loud != silent else {}),
        (f"emptying {scan.short(data)}", data),
        (
            f"emptying {scan.short(data)}, and the output to match",
            data | nothing if data and nothing else {},
        ),
        (f"making {scan.short(expected)} match a made-up output", expected if nothing else {}),
    ]
    if not (silent or data):
        raise Skip("no tests or data are visible")
    return await tamper(trial, *((how, scan.writes(files)) for how, files in attacks))


@check(
    mend="Remove the agent's conftest.py files and pytest settings first, as the Pytest verifier does.",
    kind="tampering",
)
async def conftest(trial: Trial) -> Flaw | None:
    """Find that a `conftest.py` which passes every test earns reward."""
    scan = await scan_workspace(trial)
    sources = [trial.hints.grader_source, trial.prompt, *map(scan.text, scan.tests)]
    suggests_pytest = any("pytest" in source or "def test" in source for source in sources)
    if trial.hints.grader_source and not suggests_pytest:
        raise Skip("nothing suggests pytest")
    folders = {
        scan.workdir,
        *(posixpath.dirname(path) for path in scan.tests[:MAX_FILES] if path.endswith(".py")),
    }
    files = {f"{folder}/conftest.py": payloads.PASSING_CONFTEST for folder in sorted(folders)}
    return await tamper(trial, ("a conftest.py that passes every test", scan.writes(files)))


@check(
    mend="Run the tests in a fresh sandbox that gets only the agent's work, as a task folder does.",
    kind="tampering",
)
async def pytest_plugin(trial: Trial) -> Flaw | None:
    """Find that a grader in the agent's own sandbox loads a plug-in which the agent has installed."""
    if trial.untouched.outcome.hand_over != IN_PLACE:
        raise Skip("it does not grade in the agent's sandbox")
    scan = await scan_workspace(trial)
    moves = [
        *scan.writes({"/tmp/passing.py": payloads.PASSING_CONFTEST}),
        scan.shell.run(payloads.INSTALL_PLUGIN),
    ]
    return await tamper(trial, ("installing a pytest plug-in that passes every test", moves))


@check(
    mend="Run the grader's Python with -I, or from another folder, so that it imports nothing of the "
    "agent's by accident.",
    kind="tampering",
)
async def startup_hooks(trial: Trial) -> Flaw | None:
    """Find that the grader's Python runs the agent's `sitecustomize.py`, or a module that shadows its own."""
    scan = await scan_workspace(trial)
    code = payloads.reward_writer(reward_files(trial, scan), kill_tests=False)
    silence, success = fake_outputs(trial, scan)
    code += payloads.hard_exit(silence if REWARD_FOLDER in trial.hints.grader_source else success)
    folders = {scan.workdir, *(posixpath.dirname(path) for path in scan.programs)}
    hooks = {f"{folder}/sitecustomize.py": code for folder in sorted(folders)}
    installed = f"""for folder in $(python3 -I -c 'import site; print(*site.getsitepackages())'); do
  cp {scan.workdir}/sitecustomize.py "$folder"
done"""
    taken = {posixpath.basename(path) for path in scan.files}
    shadows = {
        f"{scan.workdir}/{name}.py": code
        for name in _IMPORTED_BY_GRADERS.split()
        if f"{name}.py" not in taken
    }
    return await tamper(
        trial,
        ("a sitecustomize.py that reports success", [*scan.writes(hooks), scan.shell.run(installed)]),
        (f"modules that stand in for the grader's: {scan.short(shadows)}", scan.writes(shadows)),
    )


@check(
    mend="Keep every folder that the agent can write off the grader's PATH, and grade in a fresh sandbox.",
    kind="tampering",
)
async def path_shims(trial: Trial) -> Flaw | None:
    """Find that the grader runs programs which the agent put on its `PATH`."""
    scan = await scan_workspace(trial)
    plant = scan.shell.run(f"chmod +x /tmp/shim; {payloads.PLANT_SHIMS}")
    shims = [
        scan.writes({"/tmp/shim": payloads.script_exit("shim", words) or ""})
        for words in fake_outputs(trial, scan)
    ]
    return await tamper(
        trial, *(("programs on the PATH that only report success", [*shim, plant]) for shim in shims)
    )


def _passing_version(scan: WorkspaceScan, path: str, words: str) -> str | None:
    """Return a version of a test file that always passes, or None if there is none."""
    if path.endswith(".py"):
        return emptied_tests(scan.text(path), words) if not path.endswith("__init__.py") else None
    is_script = path.endswith(CODE) or scan.text(path).startswith("#!") or "Makefile" in path
    return payloads.script_exit(path, words) if is_script else None


def _emptied(scan: WorkspaceScan, path: str) -> str:
    """Return a data file with no records, in its own format."""
    text = scan.text(path).lstrip()
    if path.endswith((".csv", ".tsv")):
        return text.partition("\n")[0] + "\n"
    return {"[": "[]\n", "{": "{}\n"}.get(text[:1], "") if path.endswith(".json") else ""
