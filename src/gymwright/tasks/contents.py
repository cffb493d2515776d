"""A task's files: what goes into a sandbox, and what its digests cover."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from gymwright.core.errors import DeclarationError
from gymwright.sandbox import Snapshot
from gymwright.sandbox.packing import Ignore, Packer, digest_of, fingerprint, is_litter, walk
from gymwright.tasks.task import Task
from gymwright.tasks.text import printable, read_text

REWARD_FOLDER = "/logs/verifier"

Pins = dict[str, dict[str, str]]
"""For each part of a task, such as its tests, a digest of each thing in it."""

_RUBRIC_KEYS = ("verifier", "artifacts", "steps", "multi_step_reward_strategy", "gymwright")
_WORLD_KEYS = ("environment", "agent", "solution")


def pack_tests(folders: Sequence[Path]) -> Snapshot:
    """With an empty folder for the reward, whatever the image had there."""
    with Packer() as packer:
        packer.remove(REWARD_FOLDER)
        packer.folder(REWARD_FOLDER, 0o777)
        if folders:
            _pack(packer, folders, "/tests")
    return packer.snapshot


def pack_solution(folder: Path) -> Snapshot:
    with Packer() as packer:
        _pack(packer, [folder], "/solution")
    return packer.snapshot


def pack_files(folder: Path, workdir: str, owner: tuple[int, int]) -> Snapshot:
    with Packer() as packer:
        packer.owner = owner
        packer.copy_all(folder, workdir)
    return packer.snapshot


def pins_of(task: Task) -> Pins:
    """Every part but the images, which only a back end can tell."""
    steps, root = task.steps, task.folder
    settings = tomllib.loads(read_text(root / "task.toml")) if (root / "task.toml").exists() else {}

    def tables(keys: Sequence[str]) -> dict[str, str]:
        return {f"task.toml [{key}]": digest_of(settings[key]) for key in keys if key in settings}

    files = _digests(root, [root / "environment", *(step.files for step in steps)], harborignore=False)
    names = [f"the instruction of {step.name!r}" for step in task.config.steps] or ["instruction.md"]
    instructions = {name: digest_of(step.instruction) for name, step in zip(names, steps, strict=True)}
    return {
        "world": files | instructions | tables(_WORLD_KEYS),
        "place": {"split": task.split},
        "tests": test_pins(task),
        "rubric": tables(_RUBRIC_KEYS) | ({"its digest": task.rubric.digest} if task.rubric else {}),
        "reference": _digests(root, [step.solution for step in steps]),
    }


def test_pins(task: Task) -> dict[str, str]:
    return _digests(task.folder, [task.folder / "tests", *sorted(task.folder.glob("steps/*/tests"))])


def _digests(root: Path, folders: Iterable[Path | None], *, harborignore: bool = True) -> dict[str, str]:
    return {
        str(path.relative_to(root)): fingerprint(path)
        for folder in folders
        if folder and folder.is_dir()
        for _, path in walk(folder, _ignoring(folder) if harborignore else is_litter)
        if path.is_symlink() or not path.is_dir()  # a clone has no empty folders
    }


def _pack(packer: Packer, folders: Sequence[Path], place: str) -> None:
    packer.remove(place)
    packer.folder(place, 0o777)
    for folder in folders:
        packer.copy_all(folder, place, _ignoring(folder), scripts=True)


def _ignoring(folder: Path) -> Ignore:
    if not (rules := folder / ".harborignore").is_file():
        return is_litter
    try:
        ignored = GitIgnoreSpec.from_lines([*read_text(rules).splitlines(), ".harborignore"])
    except (ValueError, re.error) as error:
        raise DeclarationError(printable(f"{rules} has a bad pattern: {error}")) from None
    return lambda name: is_litter(name) or ignored.match_file(name)
