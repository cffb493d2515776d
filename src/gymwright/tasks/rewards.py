"""The file in which a task's tests leave the reward."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymwright.core.outcome import is_reward
from gymwright.grading.blame import Unclear
from gymwright.sandbox import Selection, Snapshot
from gymwright.tasks.contents import REWARD_FOLDER

REWARD_FILES = Selection([f"{REWARD_FOLDER}/reward.json", f"{REWARD_FOLDER}/reward.txt"], hidden=())
MAX_BYTES = 65536


class NoReward(Unclear):
    """The tests gave none that can be read."""

    output = ""


@dataclass(frozen=True)
class Score:
    reward: float
    others: dict[str, float]
    """The other numbers in reward.json."""
    output: str = ""

    def misses(self, least: float | Mapping[str, float] | None) -> list[str]:
        """How it falls short of a step's `min_reward`."""
        numbers = {"reward": self.reward, **self.others}
        bars = least if isinstance(least, Mapping) else {} if least is None else {"reward": least}
        return [
            f"{key} is below {bar:g}" if key in numbers else f"the tests give no {key!r}"
            for key, bar in bars.items()
            if key not in numbers or numbers[key] < bar
        ]


def read_score(files: Snapshot, key: str | None) -> Score:
    as_json, as_text = (files.read(path, MAX_BYTES + 1) for path in REWARD_FILES.paths)
    if as_json is not None:
        return parse_json(as_json, key)
    if as_text is None:
        raise NoReward(f"the tests wrote no reward file, such as {REWARD_FOLDER}/reward.txt")
    return parse_text(as_text)


def parse_text(content: bytes) -> Score:
    try:
        return Score(_finite(float(content.decode("utf-8-sig")) if len(content) <= MAX_BYTES else None), {})
    except ValueError:
        raise NoReward(f"reward.txt is not a finite number: {content[:60]!r}") from None


def parse_json(content: bytes, key: str | None) -> Score:
    if len(content) > MAX_BYTES:
        raise NoReward(f"reward.json is longer than {MAX_BYTES:,} bytes")
    try:
        numbers = {name: _finite(value) for name, value in json.loads(content).items()}
    except (ValueError, AttributeError, RecursionError, OverflowError):
        raise NoReward(f"reward.json is not a map of names to finite numbers: {content[:60]!r}") from None
    key = key or (next(iter(numbers)) if len(numbers) == 1 else "reward")
    if key not in numbers:
        has = ", ".join(f"{name!r:.60}" for name in list(numbers)[:10]) or "nothing"
        raise NoReward(f"reward.json has {has} but no {key!r}; choose one with [gymwright] reward_key")
    return Score(numbers[key], {name: value for name, value in numbers.items() if name != "reward"})


def _finite(value: Any) -> float:
    if not is_reward(value):
        raise ValueError(value)
    return float(value)
