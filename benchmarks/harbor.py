"""One trivial task, played by us and by Harbor, on a Docker daemon of the benchmark's own."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from gymwright import Graded, Gym
from tests.support import engine

TASK = {
    "instruction.md": "Write 42 to /srv/answer.",
    "task.toml": f'[environment]\ndocker_image = "{engine.IMAGE}"\nworkdir = "/srv"\n',
    "environment/docker-compose.yaml": "services:\n  main:\n    stop_grace_period: 0s\n",
    "solution/solve.sh": "#!/bin/bash\necho 42 > /srv/answer\n",
    "tests/test.sh": '#!/bin/bash\n[ "$(< /srv/answer)" = 42 ]; echo $((! $?)) > /logs/verifier/reward.txt\n',
}


@contextmanager
def task_and_engine(program: str) -> Iterator[Path]:
    if engine.NAME != "docker" or not shutil.which(program):
        sys.exit("This needs Harbor (HARBOR=path/to/harbor), and root to start a Docker daemon of its own.")
    engine.run("docker", "compose", "version")
    with tempfile.TemporaryDirectory() as folder, engine.engine() as variables:
        os.environ.update(
            variables, XDG_CACHE_HOME=folder, GYMWRIGHT_SANDBOX="bubblewrap", GYMWRIGHT_IMAGE_TOOL="docker"
        )
        for name, text in TASK.items():
            (file := Path(folder, "task", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            file.chmod(0o755)
        yield Path(folder, "task")


async def rollout(gym: Gym) -> None:
    async with gym.open("train", 0) as episode:
        outcome = await episode.play_reference()
    assert isinstance(outcome, Graded) and outcome.reward == 1, outcome


def trial_spans(program: str, task: Path, trials: int, at_once: int) -> list[list[datetime]]:
    """When each began and ended. By Harbor's own clock, so without its start-up."""
    return list(map(_span, _trials(program, task, trials, at_once)))


def timed_trials(program: str, task: Path, trials: int) -> list[tuple[float, float]]:
    """The seconds of each trial's solution and tests, with the copying of their files, and of all else.

    A task of Terminal-Bench 1 is first converted by Harbor's own tool. One more trial builds its image.
    """

    def seconds(phase: dict[str, Any]) -> float:
        began, ended = _span(phase)
        return (ended - began).total_seconds()

    with tempfile.TemporaryDirectory() as converted:
        if (task / "task.yaml").exists():
            engine.run(program, "task", "migrate", "-i", task, "-o", converted, env=_without_telemetry())
            task = Path(converted, task.name)
        _trials(program, task, 1, 1)
        results = _trials(program, task, trials, 1)
    commands = [seconds(each["agent_execution"]) + seconds(each["verifier"]) for each in results]
    return [(own, seconds(each) - own) for own, each in zip(commands, results, strict=True)]


def _without_telemetry() -> dict[str, str]:
    return {**os.environ, "HARBOR_TELEMETRY": "off"}


def _span(phase: dict[str, Any]) -> list[datetime]:
    return [datetime.fromisoformat(phase[key]) for key in ("started_at", "finished_at")]


def _trials(program: str, task: Path, trials: int, at_once: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as jobs:
        flags = ["-p", str(task), "-o", jobs, *f"-a oracle -e docker -n {at_once} -k {trials} -y".split()]
        engine.run(program, "run", *flags, env=_without_telemetry())
        results = [json.loads(file.read_text()) for file in Path(jobs).glob("*/*/result.json")]
    rewards = [(result["verifier_result"] or {}).get("rewards") for result in results]
    assert rewards == [{"reward": 1}] * trials, [result["exception_info"] for result in results]
    return results
