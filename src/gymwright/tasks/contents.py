"""Packs a task's files for sandboxes, and computes their digests."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from gymwright.core.errors import DeclarationError
from gymwright.core.gym import AuditHints
from gymwright.grading.guard.blinding import MAX_MODULE_BYTES
from gymwright.sandbox import Snapshot
from gymwright.sandbox.packing import Ignore, Packer, fingerprint, is_tool_cache, walk
from gymwright.sandbox.snapshot import OWN_FOLDER
from gymwright.tasks.task import Mount, Solution, Task
from gymwright.tasks.text import printable, read_text

REWARD_FOLDER = "/logs/verifier"
MAX_SOURCE_BYTES = 200_000
HOOK = f"{OWN_FOLDER}/trace.sh"
"""Given to the tests as `BASH_ENV`, it writes their trace."""
SOLVE = "/solution/solve.sh"

Pins = dict[str, dict[str, str]]
"""For each part of a task, such as its tests, a digest of each thing in it."""


def pack_tests(paths: Sequence[Path]) -> Snapshot:
    """Pack the tests at /tests, with `HOOK`, and an empty reward folder in place of any in the image."""
    with Packer() as packer:
        packer.copy(Path(__file__).with_name("trace.sh"), HOOK)
        packer.remove(REWARD_FOLDER)
        packer.folder(REWARD_FOLDER, 0o777)
        if paths:
            packer.remove("/tests")
            _pack(packer, paths, "/tests")
    return packer.snapshot


def sources_in(tests: Snapshot) -> dict[str, bytes]:
    """Return the text files of packed tests, by their paths in a grader. Very large ones are left out."""
    with tests.open() as archive:
        entries = [
            each for each in archive if each.name.startswith("tests/") and each.size <= MAX_MODULE_BYTES
        ]
        files = {f"/{each.name}": archive.extractfile(each) for each in entries if each.isreg()}
        return {path: text for path, file in files.items() if file and b"\0" not in (text := file.read())}


def pack_solution(solution: Solution) -> Snapshot:
    """Pack the reference at /solution."""
    with Packer() as packer:
        _pack(packer, solution.files, "/solution")
        if solution.script:
            packer.files({SOLVE: solution.script}, 0o755)
    return packer.snapshot


def pack_files(folder: Path, workdir: str, owner: tuple[int, int]) -> Snapshot:
    """Pack a folder's content into the work directory, owned by the given user and group."""
    with Packer() as packer:
        packer.owner = owner
        packer.copy_all(folder, workdir)
    return packer.snapshot


def pack_mounts(task: Task, mounts: Sequence[Mount]) -> Snapshot:
    """Pack mounts, without the tests and the reference, which a mount of the whole task would give away."""
    secret = {*task.sources.tests, *task.sources.reference}
    with Packer() as packer:
        for source, target in ((mount.source, mount.target) for mount in mounts):
            packer.remove(target)
            packer.copy(source, target)
            for name, path in walk(source) if source.is_dir() else ():
                if not secret & {path, *path.parents} - {source, *source.parents}:
                    packer.copy(path, f"{target}/{name}")
    return packer.snapshot


def pins_of(task: Task) -> Pins:
    """Return the digests of every part of a task except its images, which only a back end can give."""
    sources, rubric = task.sources, {"its digest": task.rubric.digest} if task.rubric else {}
    return {
        "world": {**_digests(task, sources.world, harborignore=False), **sources.settings.get("world", {})},
        "place": {"split": task.split},
        "tests": pins_of_tests(task),
        "rubric": {**sources.settings.get("rubric", {}), **rubric},
        "reference": _digests(task, sources.reference),
    }


def pins_of_tests(task: Task) -> dict[str, str]:
    """Return the digest of each file of the tests, as it is on disk now."""
    return _digests(task, task.sources.tests)


def hints_of(task: Task) -> AuditHints:
    """Return what an audit may know of a task."""
    return AuditHints(task.candidates, text_of_tests(task), text_in(task.sources.reference), is_local=True)


def text_of_tests(task: Task, suffix: str = "") -> str:
    """Return the joined text of the tests' files, or of those with one suffix."""
    return text_in([path for step in task.steps for path in step.grading.tests], suffix)


def text_in(paths: Iterable[Path], suffix: str = "") -> str:
    """Return the joined text of the files at or beneath these paths. Very large files are left out."""
    files = [file for file in files_in(dict.fromkeys(paths)) if file.is_file() and file.name.endswith(suffix)]
    return "\n".join(
        file.read_text(errors="replace") for file in files if file.stat().st_size <= MAX_SOURCE_BYTES
    )


def files_in(paths: Iterable[Path], *, harborignore: bool = False) -> Iterator[Path]:
    """Yield the files and links among these paths, and beneath those that are folders."""
    for top in paths:
        if top.is_dir():
            found = walk(top, _ignoring(top) if harborignore else is_tool_cache)
            yield from (path for _, path in found if path.is_symlink() or not path.is_dir())
        elif top.is_file():
            yield top


def _digests(task: Task, paths: Iterable[Path], *, harborignore: bool = True) -> dict[str, str]:
    files = files_in(paths, harborignore=harborignore)
    prefix = f"{task.folder}/"  # `relative_to` takes as long as hashing a small file
    return {str(file).removeprefix(prefix): fingerprint(file) for file in files}


def _pack(packer: Packer, paths: Sequence[Path], place: str) -> None:
    packer.folder(place, 0o777)
    for path in paths:
        if path.is_dir():
            packer.copy_all(path, place, _ignoring(path), scripts=True)
        else:
            packer.copy(path.resolve(), f"{place}/{path.name}", runnable=True)


def _ignoring(folder: Path) -> Ignore:
    """Return a test for the names that a folder's .harborignore, or the default rule, leaves out."""
    if not (rules := folder / ".harborignore").is_file():
        return is_tool_cache
    try:
        ignored = GitIgnoreSpec.from_lines([*read_text(rules).splitlines(), ".harborignore"])
    except (ValueError, re.error) as error:
        raise DeclarationError(printable(f"{rules} has a bad pattern: {error}")) from None
    return lambda name: is_tool_cache(name) or ignored.match_file(name)
