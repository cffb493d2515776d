"""One training run."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymwright.core.errors import needs_extra, require_extra
from gymwright.distributed import ranks
from gymwright.distributed.stopping import as_one_run
from gymwright.harness import HarnessSettings
from gymwright.runs import Store
from gymwright.runs.records import Measurements
from gymwright.runs.writer import TrainingLog
from gymwright.trl.rewards import Rewards
from gymwright.trl.training import agreement
from gymwright.trl.training.plan import Plan, check_writable, checkpoint_to_resume
from gymwright.trl.training.report import TrainingReport, evaluation_at
from gymwright.trl.training.tasks import check_batch_fits, check_targets, gather_tasks, preload
from gymwright.utils.background import background


def train(plan: Plan, transform: Callable[[Rewards], Rewards] | None = None) -> TrainingReport:
    """Train, save, and measure the held-out reward before and after.

    `transform` changes each batch's rewards on their way to the trainer, but not in the report.
    Under `accelerate launch`, every rank calls this and gets the report of the whole run.
    """
    with as_one_run():
        # Importing TRL takes seconds, so the quick checks come first.
        require_extra("train", "trl", "peft")
        check_writable(plan.folder)
        checkpoint = checkpoint_to_resume(plan)
        _check_harness(plan)
        plan, log = _with_targets_loaded(plan)
        if any(info.converses for info in check_targets(plan)) and plan.harness is None:
            plan = replace(plan, harness={})  # TRL's own loop ends at the model's first text
        return _train(plan, log, checkpoint, transform)


def _check_harness(plan: Plan) -> None:
    given = (plan.harness or {}).items()
    HarnessSettings.of({name: value for name, value in given if name not in ("agent", "agent_files")})


def _with_targets_loaded(plan: Plan) -> tuple[Plan, TrainingLog | None]:
    """Return the plan with its targets loaded, and the log, which must know what each was loaded from."""
    gyms, log = [preload(target, plan) for target in plan.targets], None
    if plan.store:
        pairs = zip(gyms, plan.targets, strict=True)
        named = {id(gym): (target, plan.load_options) for gym, target in pairs if gym is not target}
        log = TrainingLog(plan.store, {"model": plan.model, "config": dict(plan.config)}, named)
        if ranks.is_main():
            Store(plan.store).close()  # so that a folder that cannot be written is found now
    return replace(plan, targets=gyms), log


def _train(
    plan: Plan,
    log: TrainingLog | None,
    checkpoint: Path | None,
    transform: Callable[[Rewards], Rewards] | None,
) -> TrainingReport:
    for switch in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "TRL_EXPERIMENTAL_SILENCE"):
        os.environ.setdefault(switch, "1")
    with needs_extra("train"):
        from gymwright.trl.training.config import (
            explaining_bad_fields,
            fit_evaluation,
            grpo_config,
            load_processor,
        )
        from gymwright.trl.training.trainer import ProgressBar, make_trainer, silence_other_ranks

    config = grpo_config(plan)
    silence_other_ranks()
    _check_ranks(plan, config, checkpoint)
    processor = load_processor(plan, config)
    with ExitStack() as closing:
        tasks = gather_tasks(plan, closing, group_size=config.num_generations, seed=config.seed, store=log)
        # On resume the model is no longer the one from before; that figure is in the checkpoint's log.
        config.eval_on_start = tasks.held_out is not None and checkpoint is None
        fit_evaluation(config, plan, tasks.held_out_samples(config))
        began, waited = time.monotonic(), background().waited
        check_batch_fits(tasks, config)
        trainer, metrics = make_trainer(plan, config, processor, tasks, transform)
        with ProgressBar(trainer).display, explaining_bad_fields(plan):
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            trainer.save_model()
            if tasks.held_out:
                trainer.evaluate()
        seconds_waiting = max(ranks.gather(background().waited - waited))  # no rank returns before the save
        left_out = tasks.count_left_out()
        steps, history = trainer.state.global_step, trainer.state.log_history
        before, after = evaluation_at(0, history), evaluation_at(steps, history)
        if log:
            log.finish(Measurements(before.at(0) if before else None, after.at(steps) if after else None))
        return TrainingReport(
            before=before,
            after=after,
            steps=steps,
            rollouts=metrics.rollouts,
            invalid=metrics.invalid,
            seconds=time.monotonic() - began,
            seconds_waiting=seconds_waiting,
            tasks_left_out=left_out,
            output=config.output_dir,
            run=log.run.id if log and log.run else None,
        )


def _check_ranks(plan: Plan, config: Any, checkpoint: Path | None) -> None:
    agreement.check_ranks_read_their_own_rows(config)
    if plan.harness is None:
        agreement.check_turns_can_differ(config)
    agreement.check_alike("checkpoints to resume from", checkpoint and checkpoint.name)
