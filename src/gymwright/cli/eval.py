"""`gymwright eval`."""

import asyncio
import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from gymwright.cli import flags, policies
from gymwright.cli.output import RunProgress, described, table
from gymwright.cli.process import keep_output_for_the_report
from gymwright.cli.values import read_config, read_secrets, task_index
from gymwright.core.errors import GymwrightError, Unsupported
from gymwright.core.logs import for_terminal
from gymwright.targets import load

if TYPE_CHECKING:
    from gymwright.runs.groups import Summary
    from gymwright.runs.reasons import Reason

MAX_REASONS = 5


def eval(
    target: flags.OneTarget,
    *,
    model: policies.ModelFlags,
    group: Annotated[int, Option(min=1, help="Rollouts of each task.")] = 1,
    split: Annotated[str, Option(help="The split to play.")] = "train",
    num_tasks: Annotated[int | None, Option(min=1, help="Play its first tasks only.")] = None,
    task: Annotated[
        list[str] | None, Option(help="Play this task only, by its index or its name. Repeatable.")
    ] = None,
    selection: flags.SelectionFile = None,
    seed: Annotated[int, Option(help="For episodes.")] = 0,
    reward: flags.RewardRule = None,
    concurrency: flags.Concurrency = 16,
    retries: Annotated[int, Option(min=0, help="More attempts at an invalid rollout.")] = 2,
    timeout: flags.Timeout = 3600,
    store: flags.StoreFolder = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the last run of this same command.")] = False,
    as_json: flags.AsJSON = False,
    harness: flags.HarnessOptions = None,
    agent: flags.AgentCommand = None,
    agent_files: flags.AgentFiles = None,
    secret: flags.SecretValues = None,
    served: flags.Served,
    loading: flags.Loading,
) -> None:
    """Evaluate a model and print the summary. Exits with 1 if most rollouts were invalid."""
    from gymwright.harness import HarnessSettings, agent_for
    from gymwright.runs import Evaluation, Store, TaskSelection, evaluate
    from gymwright.runs.reasons import reasons_of
    from gymwright.runs.writer import origin_of

    if task:  # it wins, since the project file may set the other two
        selection = num_tasks = None
    options = loading.options() | served.options()
    settings = HarnessSettings.of(read_config(harness or (), "--harness")).model_dump(exclude_unset=True)

    async def run() -> "Summary":
        async with load(target, **options) as gym:
            if model.policy == policies.PolicyName.REFERENCE and not gym.info.has_reference:
                raise Unsupported(
                    f"{gym.info.name} has no reference; write a reference method or solution/solve.sh, "
                    "or give a server's --author-key"
                )
            selected = TaskSelection.read(selection).of(gym.info) if selection else None
            named = [await task_index(gym, split, each) for each in task or ()]
            plan = Evaluation(
                split=selected.split if selected else split,
                num_tasks=num_tasks,
                indices=selected.indices if selected else list(dict.fromkeys(named)) or None,
                group=group,
                seed=seed,
                dense=reward == flags.Reward.SUM if reward else None,
                retries=retries,
                concurrency=concurrency,
                timeout=timeout,
                secrets=read_secrets(secret or ()),
                keys=served.keys,
            )
            await gym.check_split(plan.split)
            player = agent_for(model.make(), settings, agent, agent_files)
            origin = origin_of(gym, target, options)
            with Store(store) as kept, progress:
                return await evaluate(gym, player, kept, plan, origin=origin, resume=resume, watch=progress)

    progress, output = RunProgress(), keep_output_for_the_report()
    try:
        summary = asyncio.run(run())
    except (KeyboardInterrupt, GymwrightError) as error:
        # An interrupt can come after a rollout is stored and before it is counted.
        if progress.run and (progress.done or isinstance(error, KeyboardInterrupt)):
            print(f"Run {progress.run.id} is kept as far as it got; add --resume to go on.", file=sys.stderr)
        raise
    with Store(store) as kept:
        count, reasons = reasons_of(kept, kept.run(summary.run))
    if as_json:
        print(json.dumps(asdict(summary) | {"reasons": [each._asdict() for each in reasons]}), file=output)
    else:
        print(table(described(summary)), *_low_rewards(count, reasons, store), sep="\n", file=output)
    if summary.invalid > summary.rollouts / 2:
        raise Exit(1)


def _low_rewards(count: int, reasons: "list[Reason]", store: Path | None) -> Iterator[str]:
    if reasons:
        yield f"\nWhy {count:,} {'rollouts have' if count > 1 else 'rollout has'} less than full marks:"
    for reason in reasons[:MAX_REASONS]:
        command = f"gymwright show {reason.example}" + (
            f" --store {shlex.quote(str(store))}" if store else ""
        )
        yield f"{reason.share:>6.0%}  {for_terminal(reason.text)}  ({command})"
    if rest := reasons[MAX_REASONS:]:
        yield f"{sum(reason.share for reason in rest):>6.0%}  for {len(rest)} other reasons"
