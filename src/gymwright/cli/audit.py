"""`gymwright audit`."""

import asyncio
import json
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from gymwright.cli import flags, policies
from gymwright.cli.output import counting
from gymwright.cli.process import keep_output_for_the_report
from gymwright.cli.values import read_secrets
from gymwright.core.errors import GymwrightError
from gymwright.targets import load

if TYPE_CHECKING:
    from gymwright.audit import AuditPlan, Check, Report
    from gymwright.core.gym import Gym
    from gymwright.runs import Store

_CHECKS = "Checks"


def audit(
    target: flags.OneTarget,
    *,
    split: Annotated[str, Option(help="The split to audit.")] = "train",
    num_tasks: Annotated[
        int | None, Option(min=1, help="A random sample of this many tasks.", show_default="8")
    ] = None,
    every_task: Annotated[bool, Option("--all", help="Every task, in place of a sample.")] = False,
    task: Annotated[list[int] | None, Option(help="This task, in place of a sample. Repeatable.")] = None,
    seed: Annotated[int, Option(help="For the sample, and for episodes.")] = 0,
    fresh: Annotated[
        bool, Option("--fresh", help="Also play the tasks that have not changed since an earlier audit.")
    ] = False,
    select: Annotated[
        Path | None,
        Option(help="Write the tasks with no finding to this file, for --selection. Audits all by default."),
    ] = None,
    replay: Annotated[
        int | None, Option(help="Play this stored rollout's calls again, and show them. Nothing else is run.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(help="Run this check alone. Repeatable.", rich_help_panel=_CHECKS)
    ] = None,
    skip: Annotated[
        list[str] | None, Option(help="Leave this check out. Repeatable.", rich_help_panel=_CHECKS)
    ] = None,
    checks: Annotated[
        list[Path] | None,
        Option(help="A Python file with checks of your own. Repeatable.", rich_help_panel=_CHECKS),
    ] = None,
    slow: Annotated[
        float, Option(min=0, help="Flag grading that takes more seconds.", rich_help_panel=_CHECKS)
    ] = 10,
    trust_shell: Annotated[
        bool,
        Option(
            "--trust-shell",
            help="The environment's own shell tool runs in a sandbox, so attack through it.",
            rich_help_panel=_CHECKS,
        ),
    ] = False,
    model: policies.ModelFlags,
    group: Annotated[
        int, Option(min=1, help="The model's attempts at each task.", rich_help_panel=policies.PANEL)
    ] = 4,
    reward: flags.RewardRule = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Episodes at a time.", show_default="2 for each core")
    ] = None,
    timeout: flags.Timeout = 3600,
    store: flags.StoreFolder = None,
    as_json: flags.AsJSON = False,
    secret: flags.SecretValues = None,
    served: flags.Served,
    loading: flags.Loading,
) -> None:
    """Audit a target and print the report. Exits with 1 on a finding, and with 2 if a check could not run."""
    from gymwright import audit as auditing
    from gymwright.audit.screening import sound_selection
    from gymwright.runs import Store
    from gymwright.runs.writer import origin_of

    if every_task and (num_tasks or task):
        raise GymwrightError("--all audits every task, so drop --num-tasks and --task")
    if select and (select.is_dir() or not select.parent.is_dir()):  # before the audit, which may take hours
        raise GymwrightError(f"cannot write {select}; --select takes a file in a folder that exists")
    options = loading.options() | served.options()
    plan = auditing.AuditPlan(
        split=split,
        num_tasks=num_tasks or (None if every_task or select else auditing.AuditPlan.num_tasks),
        reuse=not (fresh or task),
        indices=task,
        seed=seed,
        only=only or (),
        skip=skip or (),
        slow_seconds=slow,
        trust_shell=trust_shell,
        policy=model.make() if model.are_given else None,
        attempts=group,
        dense=reward == flags.Reward.SUM if reward else None,
        concurrency=concurrency or auditing.AuditPlan.concurrency,
        timeout=timeout,
        secrets=read_secrets(secret or ()),
        keys=served.keys,
    )

    async def run(kept: Store) -> int:
        every = [*auditing.CHECKS, *(each for file in checks or () for each in _checks_of(file))]
        async with load(target, **options) as gym:
            await gym.check_split(split)
            logging.getLogger("gymwright").setLevel(logging.ERROR)  # attacks break things on purpose
            if replay is not None:
                text, status = await _replay(gym, kept, replay, plan, as_json)
                print(text, file=output)
                return status
            with counting("checks") as watch:
                origin = origin_of(gym, target, options)
                report = await auditing.audit(gym, kept, plan, every, origin=origin, watch=watch)
            print(report.model_dump_json() if as_json else _with_advice(report), file=output, flush=True)
            if select:
                advice = (await sound_selection(gym, report, kept.folder)).write(select)
                print(advice, file=sys.stderr if as_json else output)
        return 1 if report.findings else 0 if report.ok else 2

    output = keep_output_for_the_report()
    with Store(store, create=replay is None) as kept:
        try:
            status = asyncio.run(run(kept))
        except KeyboardInterrupt:
            if replay is None and not (task or plan.policy):
                again = "run this again" + " without --fresh" * fresh
                print(f"The tasks that were finished are kept; {again} to go on.", file=sys.stderr)
            raise
    raise Exit(status)


def _with_advice(report: "Report") -> str:
    from gymwright.audit.display import described

    text = described(report)
    if report.unchanged:
        text += " To play every task again, add --fresh."
    if shown := [each.rollout for each in (*report.findings, *report.warnings) if each.rollout]:
        text += f" To watch a rollout, run this again with --replay {shown[0]}."
    return text


def _checks_of(file: Path) -> "list[Check]":
    from gymwright.audit.trial import checks_in
    from gymwright.authoring.importing import import_file

    if found := checks_in(import_file(file)):
        return found
    raise GymwrightError(f"{file} has no check; mark an async function with @check(mend=...)")


async def _replay(
    gym: "Gym", store: "Store", number: int, plan: "AuditPlan", as_json: bool
) -> tuple[str, int]:
    from gymwright.audit.display import transcript
    from gymwright.audit.replay import replay

    before, now = await replay(gym, store, number, plan)
    should_rise = before.settings.get("check") in ("reference", "listed_candidates")
    has_changed = now.reward is not None and now.reward != before.reward
    is_fixed = has_changed and (should_rise or before.reward is None or (now.reward or 0) < before.reward)
    if as_json:
        steps = [step.model_dump(include={"tool", "input", "output", "reward"}) for step in now.steps]
        text = json.dumps(
            {"rollout": number, "reward_before": before.reward, "reward": now.reward, "steps": steps}
        )
    else:
        was = "invalid" if before.reward is None else f"{before.reward:g}"
        text = f"{transcript(now)} (it was {was})"
    return text, 0 if is_fixed else 1
