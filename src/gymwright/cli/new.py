"""`gymwright new`."""

import asyncio
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gymwright.cli import flags, policies
from gymwright.cli.output import counting, table
from gymwright.core.errors import GymwrightError
from gymwright.core.outcome import Graded
from gymwright.sandbox import SandboxError, get_backend
from gymwright.targets import load
from gymwright.tasks.data.options import is_data_file
from gymwright.tasks.data.records import naming_file
from gymwright.tasks.scaffold import drafting, new_environment, new_task
from gymwright.tasks.text import read_text

DEFAULT_TASKS = 100


def new(
    path: Annotated[
        Path | None, Argument(help="NAME.py for a Python environment; NAME for a task folder.")
    ] = None,
    from_commit: Annotated[
        tuple[str, str] | None,
        Option(
            metavar="REPO SHA", help="Make the task from a bug-fix commit of a project tested with pytest."
        ),
    ] = None,
    from_repo: Annotated[
        str | None,
        Option(
            metavar="REPO", help="Make many tasks from such a project, from its history and planted bugs."
        ),
    ] = None,
    num_tasks: Annotated[
        int | None, Option(min=1, help="With --from-repo: how many.", show_default=str(DEFAULT_TASKS))
    ] = None,
    issue: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --from-commit: the instruction, in place of the commit's message."),
    ] = None,
    package: Annotated[
        list[str] | None, Option(help="A package that the tests need, and the project does not declare.")
    ] = None,
    image: Annotated[
        str | None, Option(help="An image with Python and pytest.", show_default="built with uv")
    ] = None,
    sandbox: flags.SandboxName = None,
    *,
    model: policies.ModelFlags,
) -> None:
    """Write a new environment or task, and play it. Exits with 1 unless only its reference passes."""
    flags.use_sandbox(sandbox)
    if from_commit and from_repo:
        raise GymwrightError("give --from-commit or --from-repo, and not both")
    if (num_tasks or model.are_given) and not from_repo:
        raise GymwrightError("--num-tasks and --model go with --from-repo")
    if issue and not from_commit:
        raise GymwrightError("--issue goes with --from-commit")
    if package and image not in (None, "host"):
        raise GymwrightError("--package does not go with an image of your own; install packages in it")
    if from_repo:
        _from_repo(path, from_repo, num_tasks or DEFAULT_TASKS, package or [], image, model)
        return
    if from_commit:
        path = _from_commit(path, *from_commit, issue, package or [], image)
    elif package or image:
        raise GymwrightError("--package and --image go with --from-commit or --from-repo")
    elif not path:
        raise GymwrightError("give a name: NAME.py for a Python environment, or NAME for a task folder")
    elif is_data_file(path):
        raise GymwrightError(
            f"a data file is an environment as it is; write {path} yourself, and give it as a target"
        )
    else:
        (new_environment if path.suffix == ".py" else new_task)(path)
    print(f"Wrote {path}")
    try:
        passed = asyncio.run(_check(path))
    except SandboxError as error:
        print(f"warning: it was not checked: {error}", file=sys.stderr)
        return
    if not passed:
        raise Exit(1)
    print(f"Next: edit it, then run: gymwright audit {shlex.quote(str(path))}")


def _from_commit(
    path: Path | None, place: str, name: str, issue: Path | None, packages: list[str], image: str | None
) -> Path:
    from gymwright.tasks.repair.commits import Commit, says_nothing
    from gymwright.tasks.repair.folder import CHANGE_OPENING, NotABugFix, Runtime, write_commit_task
    from gymwright.tasks.repair.git import open_repository

    with naming_file(issue):
        given = read_text(issue).strip() if issue else None
    with open_repository(place) as repository:
        commit = Commit.read(repository, name)
        path, text = path or Path(f"{_name_of(place)}-{commit.id[:7]}"), given or commit.message
        try:
            print("Building its world, and running its tests after the commit and before it", file=sys.stderr)
            with drafting(path) as draft:
                plan, _ = asyncio.run(
                    write_commit_task(commit, draft, get_backend(), Runtime(image, packages))
                )
                (draft / "instruction.md").write_text(f"{CHANGE_OPENING}\n\n{text}\n", encoding="utf-8")
        except NotABugFix as error:
            print(f"error: {error}", file=sys.stderr)
            raise Exit(1) from None
    turning, staying = len(plan.must_turn_green), len(plan.must_stay_green)
    print(f"Tests that fail before the commit and pass after it: {turning}. That pass both times: {staying}.")
    if says_nothing(text):
        remedy = "rewrite instruction.md, or give the issue's text with --issue FILE"
        print(f"warning: the instruction, {text!r:.80}, does not say what to do; {remedy}", file=sys.stderr)
    elif not given:
        print("instruction.md is the commit's message. Read it: it may give the fix away.")
    return path


def _from_repo(
    path: Path | None,
    place: str,
    count: int,
    packages: list[str],
    image: str | None,
    model: policies.ModelFlags,
) -> None:
    from gymwright.synthesis.maker import make_tasks
    from gymwright.tasks.repair.folder import Runtime
    from gymwright.tasks.repair.git import open_repository

    path, policy = path or Path(f"{_name_of(place)}-tasks"), model.make() if model.are_given else None
    logging.getLogger("gymwright").setLevel(logging.ERROR)  # the audit's attacks break things on purpose
    try:
        with open_repository(place) as repository, counting("tasks") as watch:
            runtime = Runtime(image, packages)
            journal = asyncio.run(
                make_tasks(repository, _name_of(place), path, count, runtime, policy, watch)
            )
    except KeyboardInterrupt:
        print(f"Stopped. The finished tasks are in {path}; run the same command to go on.", file=sys.stderr)
        raise
    print(table(journal.summary()))
    if (made := len(journal.kept)) < count:
        print(f"warning: the project gives only {made} of the {count} tasks", file=sys.stderr)
    if not made:
        raise Exit(1)
    print(f"Wrote {path}\nNext: gymwright eval {shlex.quote(str(path))} --policy reference")


def _name_of(place: str) -> str:
    path = Path(os.path.abspath(place))  # noqa: PTH100 (a link keeps its name)
    return path.name.removesuffix(".git") or path.parent.name


async def _check(path: Path) -> bool:
    async with (
        load(path.absolute()) as gym,
        gym.open("train", 0) as solved,
        gym.open("train", 0) as untouched,
    ):
        outcomes = {"the reference": await solved.play_reference(), "doing nothing": await untouched.finish()}
    for what, outcome in outcomes.items():
        print(
            f"  {what} earns {outcome.reward:g}"
            if isinstance(outcome, Graded)
            else f"  {what}: {outcome.reason}"
        )
    return [getattr(outcome, "reward", None) for outcome in outcomes.values()] == [
        gym.info.maximum,
        gym.info.floor,
    ]
