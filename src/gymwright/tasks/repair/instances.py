"""Builds the task of a data set's row: its world, without hidden tests or history, and its grader."""

import asyncio
import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.core.logs import WarnOnce
from gymwright.sandbox import Backend, Image, Network, SandboxSpec, Selection
from gymwright.sandbox.cache import kept
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.spec import HOST
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.repair.formats import R2E_SCRIPT, R2E_TESTS, Instance, paths_in
from gymwright.tasks.repair.git import GitRepository, cloned
from gymwright.tasks.repair.layers import must_run, start_build, with_layer
from gymwright.tasks.repair.project import compiled, installed, resolve
from gymwright.tasks.scaffold import TEMPLATES
from gymwright.tasks.task import Grading, Service, Solution, Sources, Task, TaskStep, UnsupportedTask
from gymwright.utils.cache import cache_folder

TEST_SECONDS = 1800
"""SWE-bench's own limit."""

# Where the publishers' images have the project's Python, which only their own harnesses activate.
_PYTHON_FOLDERS = "/opt/miniconda3/envs/testbed/bin:/opt/conda/envs/testbed/bin:/testbed/.venv/bin"
_APPLY = "git apply --whitespace=nowarn --ignore-space-change --recount"
# If the agent has put something in their way, its own tests must not run in their place.
_PUT_TESTS = "cp -R --remove-destination /tests/files/. . || exit"
_MOVE_R2E_FILES = f"""[ ! -d /{R2E_TESTS} ] || {{ rm -rf {R2E_TESTS}; cp -R /{R2E_TESTS} .; }}
[ ! -f /root/{R2E_SCRIPT} ] || cp /root/{R2E_SCRIPT} ."""

_warn = WarnOnce(logging.getLogger(__name__))


@dataclass(frozen=True)
class RowOptions:
    """The settings of a target of rows."""

    repos: str | None = None
    """A folder with a clone of each repository, as `OWNER/NAME` or `NAME`, to use in place of GitHub."""
    parsers: str | None = None
    """A module with SWE-rebench-V2's log parsers."""

    @classmethod
    def of(cls, given: Mapping[str, str]) -> Self:
        """Return the options with these values. Raises `DeclarationError` for a wrong one."""
        for unknown in given.keys() - cls.__annotations__.keys():
            raise DeclarationError(f"these rows have no setting {unknown!r}; they have repos and parsers")
        repos = Path(given["repos"]).expanduser().absolute() if given.get("repos") else None
        if repos and not repos.is_dir():
            raise DeclarationError(f"repos must be a folder of clones, and {repos} is not a folder")
        return cls(str(repos) if repos else None, given.get("parsers"))


async def task_of(instance: Instance, backend: Backend, options: TaskOptions, own: RowOptions) -> Task:
    """Build a row's world, and write its tests and reference into the cache.

    Raises `GymwrightError` if the world cannot be built, or a patch does not apply.
    """
    base = await _base_image(instance, backend, options, own)
    folder = await asyncio.to_thread(_stored, _files_of(instance, await _tests_in(instance, backend, base)))
    variables = {
        "HIDDEN": "\n".join(instance.hidden),
        "FIXED": "\n".join(paths_in(instance.fix)),
        "HAS_BUG": "1" * instance.is_inverted,
    }
    script, bug = (TEMPLATES / "row/world.sh").read_text(), instance.fix * instance.is_inverted
    image = await with_layer(backend, base, "make its world", script, bug, variables)
    image = await compiled(backend, image) if image.files else image
    path = (await backend.prepare(image)).env["PATH"]
    spec = SandboxSpec(image, env={} if image.is_host else {"PATH": f"{_PYTHON_FOLDERS}:{path}"})
    network = Network.parse(options.network) if options.network else None
    opening = (
        f"Resolve this issue of the repository in {instance.workdir}. Hidden tests will check your work."
    )
    step = TaskStep(
        name="tests",
        instruction=f"{opening}\n\n{instance.statement.strip()}",
        grading=Grading(spec, network, TEST_SECONDS, [folder / "tests"], "/tests/test.sh", instance.expected),
        solution=Solution([folder / "solution"]),
        seconds=None,
        network=network,
    )
    row = {"its row": digest_of([instance.expected, image.layers])}
    sources = Sources([], [folder / "tests"], [folder / "solution"], {"world": row})
    return Task(instance.name, folder, "train", {MAIN: Service(spec)}, [step], sources)


async def _base_image(instance: Instance, backend: Backend, options: TaskOptions, own: RowOptions) -> Image:
    """Return the image of `--image`, the row's own if it can be pulled, or else one that uv builds."""
    why = "it has no image"
    if (name := options.image or instance.image) and name != HOST:
        try:
            await backend.prepare(image := Image(name, workdir=instance.workdir, build_timeout=TEST_SECONDS))
            return image
        except ImageError as error:
            if options.image:
                raise
            why = str(error).partition("; check its name")[0]
    if not instance.is_python:
        raise UnsupportedTask(f"{why}, and only a Python project can be built without one")
    if name != HOST:
        _warn("%s: an image of its rows cannot be had, so uv builds that world", instance.repository)
    repository, commit = await asyncio.to_thread(_find_commit, instance, own)
    image = Image(files=await asyncio.to_thread(_exported, repository, commit), workdir=instance.workdir)
    day, version = await asyncio.to_thread(lambda: (repository.date(commit), repository.version(commit)))
    project = await resolve(backend, image, day, version, python=instance.python)
    return await installed(backend, replace(image, python=project.python), project)


def _find_commit(instance: Instance, own: RowOptions) -> tuple[GitRepository, str]:
    name, wanted = instance.repository, instance.commit
    if not (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and re.fullmatch(r"[0-9a-f]{7,64}\^?", wanted)):
        raise DeclarationError(f"{name!r} is not OWNER/NAME, or {wanted!r} is not a commit's id")
    if own.repos:
        places = [Path(own.repos, each) for each in (name, name.partition("/")[2])]
        if not (place := next(filter(Path.is_dir, places), None)):
            raise GymwrightError(f"{own.repos} has no clone of {name}")
        repository = GitRepository(str(place))
    else:
        try:
            repository = cloned(f"https://github.com/{name}", name.replace("/", "--"), wanted)
        except GymwrightError as error:
            remedy = f"add '#repos=FOLDER' to the target, with a clone of {name} in it"
            raise GymwrightError(f"{error}; {remedy}") from None
    if not (commit := repository.commit(wanted)):
        raise GymwrightError(f"the clone of {name} has no commit {wanted}; fetch more of it")
    return repository, commit


def _exported(repository: GitRepository, commit: str) -> Path:
    """Return a folder of the cache with a commit's files."""
    if not (folder := kept(cache_folder("trees", commit))).exists():
        with _making(folder) as draft:
            repository.write(repository.files(commit), draft)
    return folder


async def _tests_in(instance: Instance, backend: Backend, base: Image) -> dict[str, bytes]:
    """Return the grader's own test files, by their paths in the work directory."""
    top = f"{instance.workdir}/"
    selection = Selection([top + path for path in instance.tests], ["*/__pycache__"], whole=True)
    async with await start_build(backend, base) as sandbox:
        if instance.test_patch:
            await must_run(sandbox, "apply its test_patch", f"{_APPLY} -", instance.test_patch)
        elif instance.own_tests:
            await must_run(sandbox, "take its tests", _MOVE_R2E_FILES)
        found = await sandbox.snapshot(selection)
    with found.open() as archive:
        files = {f"/{entry.name}": archive.extractfile(entry) for entry in archive if entry.isreg()}
        tests = {path.removeprefix(top): file.read() for path, file in files.items() if file}
    if instance.own_tests and not any(path.startswith(f"{R2E_TESTS}/") for path in tests):
        tests = {path: text.encode(errors="replace") for path, text in instance.own_tests.items()}
    if not tests or any(".." in path.split("/") for path in tests):
        raise DeclarationError(f"its tests are not in {instance.workdir}")
    return tests


def _files_of(instance: Instance, tests: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files of a row's grader and reference. An image of R2E-Gym's has its own test command."""
    script = tests.pop(R2E_SCRIPT, b"") if instance.own_tests else b""
    gone = [path for path in paths_in(instance.test_patch) if path not in tests]
    start = f"#!/bin/bash\ncd {shlex.quote(instance.workdir)} || exit\n"
    removal = f"rm -f -- {shlex.join(gone)}\n" * bool(gone)
    test = f"{start}{removal}{_PUT_TESTS}\n{script.decode() or instance.command}\n"
    texts = {
        "tests/test.sh": test,
        "solution/solve.sh": f"{start}{_APPLY}{' -R' * instance.is_inverted} /solution/fix.patch\n",
        "solution/fix.patch": instance.fix,
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    return files | {f"tests/files/{path}": content for path, content in tests.items()}


def _stored(files: Mapping[str, bytes]) -> Path:
    """Return a folder of the cache that has just these files."""
    if not (folder := kept(cache_folder("rows", digest_of(files)[:32]))).exists():
        with _making(folder) as draft:
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
                (draft / name).chmod(0o755 if content.startswith(b"#!") else 0o644)
    return folder


@contextmanager
def _making(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `folder` if the block succeeds."""
    folder.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(".partial", f"{folder.name}.", dir=folder.parent))
    try:
        yield draft
        with suppress(OSError):  # another process was first
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
