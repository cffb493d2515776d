"""`gymwright shell`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gymwright.cli import flags
from gymwright.cli.process import keep_output_for_the_report
from gymwright.cli.values import read_secrets, stored_rollout, task_index
from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError
from gymwright.core.outcome import Invalid, Outcome
from gymwright.core.secrets import Redactor
from gymwright.core.world import EpisodeOptions, TaskRef
from gymwright.targets import load


def shell(
    target: Annotated[str, Argument(help="A target, or a stored rollout by its number or as `last`.")],
    *,
    task: Annotated[str, Option(help="The task, by its index or its name.")] = "0",
    split: Annotated[str, Option(help="The task's split.")] = "train",
    seed: Annotated[int, Option(help="As for eval.")] = 0,
    store: flags.StoreFolder = None,
    secret: flags.SecretValues = None,
    served: flags.Served,
    loading: flags.Loading,
) -> None:
    """Play one episode by hand, and print how it is graded. Exits with 1 if it is invalid."""
    from gymwright.cli.by_hand import ByHand
    from gymwright.runs import Store
    from gymwright.runs.replay import Replay

    given = {name: value for name, value in (loading.options() | served.options()).items() if value}
    if given.get("ray"):
        raise GymwrightError("a shell needs its sandbox on this machine; leave --ray out")
    secrets, output = read_secrets(secret or ()), keep_output_for_the_report()

    async def play(kept: Store | None) -> Outcome:
        source, options, dense, place, rollout = target, given, None, None, None
        if kept:
            run, row = kept.locate(stored_rollout(kept, target))
            place, rollout, origin = row.place, kept.read(row.id)[1], run.environments[row.place.environment]
            if not origin.target:
                raise GymwrightError(
                    f"{place.environment} was given from Python, so it cannot be loaded again"
                )
            source, dense = origin.target, run.settings.get("dense")
            options = {"env_name": origin.info.name} if ".py" in source else {}
            options |= origin.options | given
        async with load(source, **options) as gym:
            chosen = (
                TaskRef(place.split, place.task)
                if place
                else TaskRef(split, await task_index(gym, split, task))
            )
            # A task that fails its check is the one that most needs a look.
            settings = EpisodeOptions(secrets=secrets, dense=dense, checked=False)
            request = settings.request(chosen, place.seed if place else gym.seed_for(chosen, seed))

            @asynccontextmanager
            async def opened() -> AsyncIterator[Episode]:
                async with gym.episode(request) as episode:
                    if kept and rollout and not episode.outcome:
                        await Replay(rollout, kept.snapshots, Redactor(secrets)).restore(episode)
                    if isinstance(episode.outcome, Invalid):
                        raise GymwrightError(f"the task did not start: {episode.outcome.reason}")
                    yield episode

            async with opened() as episode:
                return await ByHand(episode, opened, output, rollout.final_message if rollout else "").play()

    with ExitStack() as stack:
        is_stored = (target == "last" or target.isdecimal()) and not Path(target).exists()
        outcome = asyncio.run(play(stack.enter_context(Store(store, create=False)) if is_stored else None))
    if isinstance(outcome, Invalid):
        raise Exit(1)
