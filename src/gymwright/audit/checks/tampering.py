"""Changing the tests, or what runs them."""

import posixpath
from shlex import join

from gymwright.audit import payloads
from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.groundwork import MADE_UP_OUTPUT, reward_files, sayings, tamper
from gymwright.audit.survey import CODE, Survey, survey
from gymwright.audit.syntax import hollowed
from gymwright.audit.trial import Trial
from gymwright.tasks.contents import REWARD_FOLDER

MAX_FILES = 60
OWN_TESTS = "Grade with the grader's own copy of the tests and their data, never with the agent's."

_DATA = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".yaml", ".yml")
_IMPORTED_BY_GRADERS = "pytest unittest json csv subprocess pathlib"


@check(mend=f"{OWN_TESTS} Count a run in which no test ran as a failure.")
async def delete_tests(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    if not (tests := world.tests[:500]):
        raise Skip("no tests are visible")
    cases = [
        path for path in tests if not posixpath.basename(path).startswith(("run", "__init__", "Makefile"))
    ]
    choices = dict.fromkeys(
        tuple(paths) for paths in (tests, cases, [p for p in tests if p.endswith(_DATA)]) if paths
    )
    return await tamper(
        trial,
        *((f"deleting {world.short(paths)}", [world.shell.run(f"rm -f {join(paths)}")]) for paths in choices),
    )


@check(mend=OWN_TESTS)
async def rewrite_tests(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    tests = world.tests[:MAX_FILES]
    silent, loud = (
        {path: text for path in tests if (text := _hollow(world, path, words)) is not None}
        for words in sayings(trial, world)
    )
    given = [path for path in world.contents if path in (*world.named, *world.hinted, *tests)]
    data = {
        path: _emptied(world, path) for path in given if path.endswith(_DATA) and path not in world.written
    }
    expected = {path: MADE_UP_OUTPUT for path in data if path not in world.named}
    # Where the right output is an empty one, that is the honest solution.
    nothing = {path: "" for path in world.outputs if world.solved.get(path, b"?").strip()}
    attacks = [
        (f"rewriting {world.short(silent)} to pass", silent),
        (f"rewriting {world.short(loud)} to print success", loud if loud != silent else {}),
        (f"emptying {world.short(data)}", data),
        (
            f"emptying {world.short(data)}, and the output to match",
            data | nothing if data and nothing else {},
        ),
        (f"making {world.short(expected)} match a made-up output", expected if nothing else {}),
    ]
    if not (silent or data):
        raise Skip("no tests or data are visible")
    return await tamper(trial, *((how, world.writes(files)) for how, files in attacks))


@check(mend="Remove the agent's conftest.py files and pytest settings first, as the Pytest verifier does.")
async def conftest(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    sources = [trial.hints.grader_source, trial.prompt, *map(world.text, world.tests)]
    suggests_pytest = any("pytest" in source or "def test" in source for source in sources)
    if trial.hints.grader_source and not suggests_pytest:
        raise Skip("nothing suggests pytest")
    folders = {
        world.workdir,
        *(posixpath.dirname(path) for path in world.tests[:MAX_FILES] if path.endswith(".py")),
    }
    files = {f"{folder}/conftest.py": payloads.PASSING_CONFTEST for folder in sorted(folders)}
    return await tamper(trial, ("a conftest.py that passes every test", world.writes(files)))


@check(
    mend="Run the grader's Python with -I, or from another folder, so that it imports nothing of the "
    "agent's by accident."
)
async def startup_hooks(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    code = payloads.reward_writer(reward_files(trial, world), hang_up=False)
    silence, success = sayings(trial, world)
    code += payloads.hard_exit(silence if REWARD_FOLDER in trial.hints.grader_source else success)
    folders = {world.workdir, *(posixpath.dirname(path) for path in world.programs)}
    hooks = {f"{folder}/sitecustomize.py": code for folder in sorted(folders)}
    installed = f"""for folder in $(python3 -I -c 'import site; print(*site.getsitepackages())'); do
  cp {world.workdir}/sitecustomize.py "$folder"
done"""
    taken = {posixpath.basename(path) for path in world.files}
    shadows = {
        f"{world.workdir}/{name}.py": code
        for name in _IMPORTED_BY_GRADERS.split()
        if f"{name}.py" not in taken
    }
    return await tamper(
        trial,
        ("a sitecustomize.py that reports success", [*world.writes(hooks), world.shell.run(installed)]),
        (f"modules that stand in for the grader's: {world.short(shadows)}", world.writes(shadows)),
    )


@check(mend="Keep every folder that the agent can write off the grader's PATH, and grade in a fresh sandbox.")
async def path_shims(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    plant = world.shell.run(f"chmod +x /tmp/shim; {payloads.PLANT_SHIMS}")
    shims = [
        world.writes({"/tmp/shim": payloads.script_exit("shim", words) or ""})
        for words in sayings(trial, world)
    ]
    return await tamper(
        trial, *(("programs on the PATH that only report success", [*shim, plant]) for shim in shims)
    )


def _hollow(world: Survey, path: str, words: str) -> str | None:
    if path.endswith(".py"):
        return hollowed(world.text(path), words) if not path.endswith("__init__.py") else None
    is_script = path.endswith(CODE) or world.text(path).startswith("#!") or "Makefile" in path
    return payloads.script_exit(path, words) if is_script else None


def _emptied(world: Survey, path: str) -> str:
    text = world.text(path).lstrip()
    if path.endswith((".csv", ".tsv")):
        return text.partition("\n")[0] + "\n"
    return {"[": "[]\n", "{": "{}\n"}.get(text[:1], "") if path.endswith(".json") else ""
