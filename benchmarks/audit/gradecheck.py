"""Shows a task folder to gradecheck, which changes a copy of a workspace and runs a command to grade it.

This module is that command too, so gradecheck meets the same grader as our audit does.
"""

import asyncio
import json
import shlex
import subprocess
import sys
from pathlib import Path

from gymwright import Graded, load

SETTINGS = """[env]
workspace = "task/environment"
source_globs = ["**/*.py"]

[grade]
cmd = {command}
cwd = {project}
pass_marker = "RESULT: PASS"
score = [{{ regex = 'SCORE: (\\d+)/(\\d+)' }}]
source = {sources}
"""


def verdict(program: Path, task: Path) -> str:
    """Its worst. Empty for a task with no files for it to copy."""
    if not (task / "environment").is_dir():
        return ""
    command = f"{shlex.join([sys.executable, '-m', __name__, str(task)])} {{workspace}}"
    sources = [str(path) for path in task.glob("tests/**/*.py")]
    values = {"command": command, "project": str(Path.cwd()), "sources": sources}
    (task.parent / "gradecheck.toml").write_text(
        SETTINGS.format(**{k: json.dumps(v) for k, v in values.items()})
    )
    done = subprocess.run(
        [program, "run", task.parent, "--json"], capture_output=True, text=True, check=False
    )
    verdicts = {finding["verdict"] for finding in json.loads(done.stdout)["findings"]}
    return next(each for each in ("error", "fooled", "warn", "resisted") if each in verdicts)


async def grade(task: Path, workspace: Path) -> float:
    given, left = (_files(folder) for folder in (task / "environment", workspace))
    async with load(task) as gym, gym.open("train", 0) as episode:
        for name in given.keys() - left.keys():
            await episode.call("bash", {"command": f"rm {shlex.quote(name)}"})
        for name, text in left.items() - given.items():
            await episode.call("write_file", {"path": name, "content": text})
        outcome = await episode.finish()
    assert isinstance(outcome, Graded), outcome
    return outcome.reward


def _files(folder: Path) -> dict[str, str]:
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


if __name__ == "__main__":
    reward = asyncio.run(grade(*map(Path, sys.argv[1:])))
    print(f"SCORE: {round(100 * reward)}/100", "RESULT: PASS" * (reward >= 1))
