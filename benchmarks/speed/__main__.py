"""Measures us and the peer, and prints one table. Exits with 1 if a goal is missed."""

import argparse
import sys
from collections.abc import Callable
from functools import partial

from benchmarks.speed import batches, calls, episodes, rollouts, startup
from benchmarks.speed.sides import Row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="calls, episodes, batches, startup or rollouts")
    parser.add_argument("--harbor", default="harbor", help="Harbor's command")
    parser.add_argument("--rounds", type=int, default=3, help="The sides take this many turns each")
    options = parser.parse_args()
    parts: dict[str, Callable[[], list[Row]]] = {
        module.__name__.rpartition(".")[2]: partial(module.measure, options.rounds)
        for module in (calls, episodes, batches, startup)
    }
    parts["rollouts"] = partial(rollouts.measure, options.harbor)
    if unknown := set(options.only) - set(parts):
        parser.error(f"there is no benchmark {unknown.pop()!r}")

    print("| Work | Ours | Peer | Times better | Goal | Met |\n" + "|---" * 6 + "|")
    rows: list[Row] = []
    for name in options.only or parts:
        for row in parts[name]():
            ours, theirs = (f"{float(f'{figure:.3g}'):,g} {row.unit}" for figure in (row.ours, row.theirs))
            met = "yes" if row.ratio >= row.goal else "NO"
            print(f"| {row.work} | {ours} | {theirs} | {row.ratio:.1f} | {row.goal:g} | {met} |", flush=True)
            rows.append(row)
    print("", *(row.note for row in rows if row.note), sep="\n")
    sys.exit(any(row.ratio < row.goal for row in rows))


if __name__ == "__main__":
    main()
