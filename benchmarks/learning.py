"""Does the reward teach? The frozen recipe on fresh seeds, with true rewards and with shuffled ones."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from demo.recipe import learn
from gymwright.trl.rewards import Rewards

# With nothing to learn, the entropy bonus alone does harm, which could hide a gain. Hence the third kind.
KINDS: dict[str, dict[str, float]] = {"true": {}, "shuffled": {}, "shuffled-no-bonus": {"entropy_coef": 0.0}}
NEEDED_GAIN = 0.25
CHANCE_GAIN = 0.09  # two standard errors of the difference between two means of 240 coin tosses


def measure(seed: int, kind: str) -> bool:
    """Print one row of the table, and say whether it meets its bar."""
    order, shuffled = random.Random(seed), kind != "true"

    def shuffle(rewards: Rewards) -> Rewards:
        return order.sample(rewards, len(rewards))

    with tempfile.TemporaryDirectory() as folder:
        report = learn(Path(folder), seed, shuffle if shuffled else None, None, **KINDS[kind])
    before, after, gain = report.before, report.after, report.gain
    assert before and after and gain is not None
    met = gain < CHANCE_GAIN if shuffled else gain >= NEEDED_GAIN
    print(
        f"| {seed} | {kind} | {before.reward:.3f} | {after.reward:.3f} "
        f"| {gain:+.3f} | {after.samples} | {before.invalid + after.invalid} | {'yes' if met else 'NO'} |",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--rewards", choices=list(KINDS), nargs="+", default=list(KINDS))
    options = parser.parse_args()
    print("| Seed | Rewards | Before | After | Gain | Samples | Invalid | Meets its bar |")
    print("|---" * 8 + "|", flush=True)
    met = [measure(seed, kind) for kind in options.rewards for seed in options.seeds]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
