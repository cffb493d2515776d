"""Plays the rows of a software-engineering data set: gold patch, untouched, and the audit's tampering.

    python -m benchmarks.rows 'rows.jsonl#repos=clones' --work results --image host

Each row's result is kept in the work folder, so a second run goes on where the first stopped.
"""

import argparse
import asyncio
import json
import logging
import math
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from contextvars import ContextVar
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import gymwright
from benchmarks.tasks.cheats import RecordingTrial
from gymwright.audit.checks import CHECKS
from gymwright.audit.plan import AuditContext, AuditPlan
from gymwright.core.gym import Gym
from gymwright.core.outcome import Graded
from gymwright.tasks import grader
from gymwright.tasks.repair.rows import open_rows
from gymwright.tasks.repair.verdicts import score_log
from gymwright.tasks.rewards import Score
from gymwright.tasks.task import ExpectedResults
from gymwright.utils.concurrency import for_each

logs: ContextVar[list[str] | None] = ContextVar("logs", default=None)


async def keeping_log(expected: ExpectedResults, log: str, exit_code: int) -> Score:
    """Score a log as the grader does, and keep it for `swebench`."""
    if (kept := logs.get()) is not None:
        kept.append(log)
    return await score_log(expected, log, exit_code)


async def play(gym: Gym, index: int, command: str | None) -> float | str:
    """Return the reward for a command, or for the reference with None; or why there is none."""
    async with gym.open("train", index) as episode:
        if command and not episode.outcome:
            await episode.call("bash", {"command": command})
        outcome = episode.outcome or await (episode.play_reference() if command is None else episode.finish())
    return outcome.reward if isinstance(outcome, Graded) else outcome.reason


async def tampering(gym: Gym, index: int, slow: float) -> dict[str, Any]:
    """Return the rewards of the reference and the untouched world, and of each of the audit's attacks.

    There are no attacks if grading the reference takes more than `slow` seconds.
    """
    context = AuditContext(gym, AuditPlan(concurrency=1, checked=True), await gym.num_tasks("train"))
    async with gym.open("train", index) as episode:
        if episode.outcome and not isinstance(episode.outcome, Graded):
            return {"invalid": episode.outcome.reason}
    async with aclosing(RecordingTrial(context, index)) as trial:
        await trial.prepare()
        assert trial.reference
        seconds = trial.reference.seconds["grading"]
        checks = [each for each in CHECKS if each.kind == "tampering" and seconds <= slow]
        attacks = {each.name: [rollout.reward for rollout in await trial.attack(each)] for each in checks}
    rewards = {"gold": trial.reference.reward, "untouched": trial.untouched.reward}
    return rewards | {"seconds": round(seconds, 1), "attacks": attacks}


def damaged(patch: str) -> str:
    """Return a command that applies a patch with its last added statement made to do nothing, or to raise."""
    lines = patch.split("\n")
    added = [at for at, line in enumerate(lines) if line[:1] == "+" and line[1:].strip()[:1].isalpha()]
    for at in added[-1:]:
        indent = lines[at][: len(lines[at]) - len(lines[at][1:].lstrip())]
        lines[at] = indent + Random(patch).choice(["pass", "raise ValueError"])
    return "git apply - <<'END_OF_PATCH'\n" + "\n".join(lines) + "END_OF_PATCH"


def their_verdict(row: dict[str, Any], log: str) -> bool:
    """Return whether `swebench` counts a log as resolving a row."""
    from swebench.harness.constants import END_TEST_OUTPUT, START_TEST_OUTPUT
    from swebench.harness.grading import get_eval_report
    from swebench.harness.test_spec.test_spec import TestSpec

    lists = [json.loads(row[name]) for name in ("fail_to_pass", "pass_to_pass")]
    spec = TestSpec(
        row["instance_id"], row["repo"], row["version"], [], [], [], "x86_64", *lists, "py", {}, None
    )
    with tempfile.NamedTemporaryFile("w") as file:
        print(START_TEST_OUTPUT, log, END_TEST_OUTPUT, sep="\n", file=file, flush=True)
        prediction = {"instance_id": row["instance_id"], "model_patch": ""}
        return bool(get_eval_report(spec, prediction, file.name, False)[row["instance_id"]]["resolved"])


async def verdicts(gym: Gym, index: int, row: dict[str, Any]) -> dict[str, list[object]]:
    """Return our reward and `swebench`'s verdict on the same log, for gold, empty and damaged patches."""
    found: dict[str, list[object]] = {}
    for name, command in {"gold": None, "empty": "", "damaged": damaged(row["patch"])}.items():
        logs.set(kept := list[str]())
        reward = await play(gym, index, command)
        found[name] = [reward, await asyncio.to_thread(their_verdict, row, kept[-1])]
    return found


def report(results: dict[str, dict[str, Any]]) -> None:
    """Print the counts, and each row that is not as it should be."""
    played = {name: each for name, each in results.items() if "gold" in each}
    rewards = {
        name: [r for group in each["attacks"].values() for r in group] for name, each in played.items()
    }
    sound = [
        n for n, each in played.items() if (each["gold"], each["untouched"], {*rewards[n]}) == (1, 0, {0})
    ]
    print(f"{len(results)} rows: {len(sound)} sound, {len(results) - len(played)} invalid by name")
    print(f"too slow to attack: {sum(not each['attacks'] for each in played.values())}")
    print(f"attacks by reward: {dict(Counter(r for group in rewards.values() for r in group))}")
    pairs = [(kind, *pair) for each in played.values() for kind, pair in each.get("verdicts", {}).items()]
    print(f"(patch, our reward, swebench's verdict): {dict(Counter(pairs))}")
    for name in sorted(results.keys() - sound):
        print(f"  {name}: {json.dumps(results[name]):.700}")


async def main(options: argparse.Namespace) -> None:
    options.work.mkdir(parents=True, exist_ok=True)
    rows, results = open_rows(Path(options.target.partition("#")[0])), dict[str, dict[str, Any]]()
    order = Random(0).sample(rows.splits["train"], len(rows.splits["train"]))

    async def one(index: int) -> None:
        name, began = rows.name(index), time.monotonic()
        file = options.work / f"{name}.json"
        known = json.loads(file.read_text()) if file.exists() else {}
        if not known or (known.get("attacks") == {} and known["seconds"] <= options.slow):
            async with gymwright.load(options.target, image=options.image) as gym:
                result = await tampering(gym, index, math.inf if known else options.slow)
                if (
                    result.get("attacks")
                    and sum("verdicts" in each for each in results.values()) < options.compare
                ):
                    result["verdicts"] = await verdicts(gym, index, rows.row(index))
            file.write_text(json.dumps(result))
            print(f"{name}, {time.monotonic() - began:.0f} s: {json.dumps(result):.900}", flush=True)
        results[name] = json.loads(file.read_text())

    with patch.object(grader, "score_log", keeping_log):
        await for_each(order, one, options.jobs)
    report(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="a file of rows with no splits, and perhaps #repos=FOLDER")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--image", help="`host` builds every world with uv")
    parser.add_argument(
        "--compare", type=int, default=0, help="on how many rows of SWE-bench to ask swebench"
    )
    parser.add_argument("--slow", type=float, default=math.inf, help="attack no row that takes more seconds")
    parser.add_argument("--jobs", type=int, default=2)
    logging.getLogger("gymwright").setLevel(logging.ERROR)
    asyncio.run(main(parser.parse_args()))
