"""Makes tasks from a repository, and reports their yield and their cost in processor time.

python -m benchmarks.repositories REPO --work folder --num-tasks 100
python -m benchmarks.repositories REPO --commits 10
python -m benchmarks.repositories REPO --swesmith    # needs `pip install libcst astor tree-sitter`
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

from gymwright.sandbox import get_backend
from gymwright.synthesis.candidates import Planter, mined
from gymwright.tasks.repair.folder import Runtime
from gymwright.tasks.repair.git import GitRepository, open_repository
from gymwright.utils.concurrency import for_each

NEW = [sys.executable, "-m", "gymwright", "new"]
FIX = re.compile(r"(?i)\b(fix|bug)")
_BUSY = (0, 1, 2, 5, 6)  # user, nice, system, and both kinds of interrupt


def busy_seconds() -> float:
    """Return how long the cores that we may use have been busy. Sandboxes' processes are not our children."""
    lines = {name: ticks for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines())}
    own = [lines[f"cpu{core}"] for core in os.sched_getaffinity(0)]
    return sum(int(ticks[column]) for ticks in own for column in _BUSY) / os.sysconf("SC_CLK_TCK")


def make(place: str, folder: Path, count: int) -> None:
    """Run `new --from-repo` on cores that are otherwise idle."""
    had, began = len(list(folder.glob("*/*/task.toml"))), busy_seconds()
    subprocess.run([*NEW, str(folder), "--from-repo", place, "--num-tasks", str(count)], check=True)
    made, minutes = len(list(folder.glob("*/*/task.toml"))) - had, (busy_seconds() - began) / 60
    print(f"{made} tasks in {minutes:.1f} CPU minutes: {made / minutes:.1f} a minute")


def try_commits(repository: GitRepository, place: str, count: int, seed: int) -> None:
    """Run `new --from-commit` on random commits that say they fix something, and change code and a test."""
    names = [each.key for each in mined(repository, "HEAD", get_backend(), Runtime())]
    fixes = [name for name in names if FIX.search(repository.message(name).partition("\n")[0])]
    for name in Random(seed).sample(fixes, count):
        with tempfile.TemporaryDirectory() as scratch:
            command = [*NEW, f"{scratch}/task", "--from-commit", place, name]
            done = subprocess.run(command, capture_output=True, text=True)
        said = done.stderr.partition("error: ")[2] if done.returncode else "works"
        print(f"{name} of {repository.date(name)}: {said:.600}", flush=True)


def swesmith_bugs(tree: Path, paths: list[str]) -> Iterator[dict[str, bytes]]:
    """Yield the files of each bug that swesmith's rules make, one for each rule and entity."""
    from swesmith.bug_gen.adapters.python import get_entities_from_file_py
    from swesmith.bug_gen.procedural.python import MODIFIERS_PYTHON
    from swesmith.bug_gen.utils import apply_code_change

    for path in paths:
        entities, original = list[object](), (tree / path).read_bytes()
        get_entities_from_file_py(entities, str(tree / path))
        for modifier in MODIFIERS_PYTHON:
            for entity in filter(modifier.can_change, entities):
                if bug := modifier.modify(entity):
                    apply_code_change(entity, bug)
                    yield {path: (tree / path).read_bytes()}
                    (tree / path).write_bytes(original)


async def compare(repository: GitRepository) -> None:
    """Count the bugs that break some tests and not all, which is swesmith's rule, for its edits and ours."""
    with tempfile.TemporaryDirectory() as scratch:
        head, tree = repository.commit("HEAD") or "", Path(scratch, "tree")
        planter = await Planter.of(repository, head, get_backend(), Runtime(), tree)
        ours = [
            {each.path: planter.sources[each.path].replaced([each.replacement])}
            for each in planter.mutations().values()
        ]
        theirs = list(swesmith_bugs(tree, sorted({path for path, _ in planter.reach})))

        async def is_valid(files: dict[str, bytes]) -> bool:
            passed = (await planter.bench.run(list(planter.seconds), files, seconds=10)).passed
            return bool(passed and planter.passing - passed)

        for name, bugs in {"swesmith": theirs, "gymwright": ours}.items():
            valid = sum(await for_each(bugs, is_valid, 2))
            print(f"{name}: {valid} of {len(bugs)} edits break some tests and not all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("--work", type=Path, help="make tasks in this folder")
    parser.add_argument("--num-tasks", type=int, default=100)
    parser.add_argument("--commits", type=int, help="try `--from-commit` on this many fixes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--swesmith", action="store_true", help="compare the yield of its rules with ours")
    options = parser.parse_args()
    with open_repository(options.repository) as opened:
        if options.work:
            make(options.repository, options.work, options.num_tasks)
        if options.commits:
            try_commits(opened, options.repository, options.commits, options.seed)
        if options.swesmith:
            asyncio.run(compare(opened))
