"""One training run."""

import json
import logging
import math
import os
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymwright.audit.current import audit_doubt
from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.core.world import TaskRef
from gymwright.interop.target import ForeignTarget
from gymwright.runs import Store
from gymwright.targets import Target, load, local_path
from gymwright.trl import ranks
from gymwright.trl.background import background
from gymwright.trl.curriculum import SignalSampler
from gymwright.trl.dataset import dataset_of
from gymwright.trl.harnessed import Harnessed
from gymwright.trl.log import TrainingLog
from gymwright.trl.rewards import Rewards
from gymwright.trl.stopping import as_one_run
from gymwright.trl.training import agreement
from gymwright.trl.training.plan import Plan
from gymwright.trl.training.report import Report, Tally, evaluation_at
from gymwright.trl.training.room import check_room
from gymwright.trl.training.tasks import Tasks, gather_tasks

logger = logging.getLogger(__name__)


def train(plan: Plan, transform: Callable[[Rewards], Rewards] | None = None) -> Report:
    """Train, save, and measure the held-out reward before and after.

    `transform` changes each batch's rewards on their way to the trainer, but not in the report.
    Under `accelerate launch`, every rank calls this and gets the report of the whole run.
    """
    with as_one_run():
        return _train(plan, transform)


def _train(plan: Plan, transform: Callable[[Rewards], Rewards] | None) -> Report:
    checkpoint = _checkpoint_to_resume(plan)
    loaded = [_loaded(target, plan) for target in plan.targets]
    named = {
        id(gym): (name, plan.load_options)
        for gym, name in zip(loaded, plan.targets, strict=True)
        if gym is not name
    }
    log = plan.store and TrainingLog(plan.store, {"model": plan.model, "config": dict(plan.config)}, named)
    if log and ranks.is_main():
        Store(plan.store).close()  # so that a folder that cannot be written is found now
    plan = replace(plan, targets=loaded)
    _check_targets(plan)
    for switch in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "TRL_EXPERIMENTAL_SILENCE"):
        os.environ.setdefault(switch, "1")
    with needs_extra("train"):  # these take seconds to import, so the quick checks come first
        from trl import GRPOTrainer

        from gymwright.trl.training.config import fit_evaluation, grpo_config
        from gymwright.trl.training.model import load_processor, lora_config
        from gymwright.trl.training.progress import ProgressBar, quieten_other_ranks

    config = grpo_config(plan)
    quieten_other_ranks()
    agreement.check_ranks_read_their_own_rows(config)
    if plan.harness is None:
        agreement.check_turns_can_differ(config)
    if log:
        log.check_shared()
    agreement.check_alike("checkpoints to resume from", checkpoint and checkpoint.name)
    processor = load_processor(plan, config)
    with ExitStack() as closing:
        settings = {"group_size": config.num_generations, "seed": config.seed, "store": log}
        tasks = gather_tasks(plan, closing, **settings)
        _check_enough_tasks(tasks, config)
        # On resume the model is no longer the one from before; that figure is in the checkpoint's log.
        config.eval_on_start = tasks.held_out is not None and checkpoint is None
        began, waited = time.monotonic(), background().waited
        samples = (
            len(tasks.held_out.rows) * (config.num_generations_eval or config.num_generations)
            if tasks.held_out
            else 0
        )
        fit_evaluation(config, plan, samples)
        _check_room(tasks, config)
        harnessed = None if plan.harness is None else Harnessed(tasks.train, **plan.harness)
        rows, held_out = (
            mix and (Harnessed.rows_of(mix) if harnessed else mix.rows)
            for mix in (tasks.train, tasks.held_out)
        )
        assert rows
        if not harnessed:
            factories = tasks.train.environment_factory.values()
            agreement.check_alike("tools", [factory.tool_names for factory in factories])
        sampler = SignalSampler(rows, config.seed) if plan.favour_signal else None
        tally = Tally(samples, transform, sampler)
        try:
            trainer = GRPOTrainer(
                model=plan.model,
                args=config,
                processing_class=processor,
                peft_config=lora_config(plan),
                train_dataset=sampler.dataset if sampler else dataset_of(rows),
                eval_dataset=dataset_of(held_out) if held_out else None,
                environment_factory=None if harnessed else tasks.train.environment_factory,
                rollout_func=harnessed and harnessed.rollout_func,
                reward_funcs=tally,
            )
        except (ImportError, OSError, ValueError) as error:
            raise GymwrightError(f"cannot set the trainer up: {' '.join(str(error).split())}") from error
        with ProgressBar(trainer).display:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            trainer.save_model()
            if tasks.held_out:
                trainer.evaluate()
        seconds_waiting = max(ranks.gather(background().waited - waited))  # no rank returns before the save
        if log:
            log.finish()
        steps, history = trainer.state.global_step, trainer.state.log_history
        return Report(
            before=evaluation_at(0, history),
            after=evaluation_at(steps, history),
            steps=steps,
            rollouts=tally.rollouts,
            invalid=tally.invalid,
            seconds=time.monotonic() - began,
            seconds_waiting=seconds_waiting,
            tasks_left_out=tasks.left_out,
            output=config.output_dir,
            run=log.run.id if log and log.run else None,
        )


def _checkpoint_to_resume(plan: Plan) -> Path | None:
    folder = plan.folder
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise GymwrightError(f"cannot write in {nearest}; give --output a folder")
    whole = [path for path in folder.glob("checkpoint-*") if _is_whole(path)]
    latest = max(whole, key=lambda path: (len(path.name), path.name), default=None)
    if plan.resume and latest is None:
        raise GymwrightError(f"{folder} holds no checkpoint to resume from")
    if not plan.resume and (latest or any(folder.glob("*.safetensors"))):
        raise GymwrightError(
            f"{folder} holds an earlier run; pass --resume to go on with it, or another --output"
        )
    if latest and (latest / "adapter_config.json").exists() == (plan.lora_rank is None):
        raise GymwrightError(
            f"{latest} was trained {'with' if plan.lora_rank else 'without'} --full; resume it so"
        )
    return latest


def _is_whole(checkpoint: Path) -> bool:
    """The main rank writes the trainer's state last, but a stop may find another still writing its own."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return all(map(zipfile.is_zipfile, checkpoint.glob("rng_state*.pth")))


def _loaded(target: Target, plan: Plan) -> Target:
    """A folder, a data file or another framework's tasks are read once, for training and evaluation."""
    if ForeignTarget.read(target) or plan.load_options.get("ray"):
        return load(target, **plan.load_options, **_where(plan))
    path = local_path(target)
    return load(target, **plan.load_options) if path and path.suffix != ".py" else target


def _where(plan: Plan) -> Any:
    return {key: plan.spec.get(key) for key in ("env_name", "api_key", "author_key")}


def _check_targets(plan: Plan) -> None:
    async def reach(target: Any) -> None:
        async with load(target, **_where(plan)) as gym:
            for split in filter(None, (plan.spec.get("split", "train"), plan.eval_split)):
                await gym.check_split(split)
            if doubt := audit_doubt(gym.info, plan.store):
                logger.warning("%s may pay for hacks: %s; see gymwright audit", gym.info.name, doubt)

    if plan.weights and (
        len(plan.weights) != len(plan.targets) or not all(0 < w < math.inf for w in plan.weights)
    ):
        raise GymwrightError(f"give one positive --weight for each of the {len(plan.targets)} targets")
    for target in plan.targets:
        background().run(reach(target))


def _check_room(tasks: Tasks, config: Any) -> None:
    held_out = config.per_device_eval_batch_size * config.world_size if tasks.held_out else 0
    for spec in tasks.train.specs.values():
        task = TaskRef(spec.source.settings.split, spec.rows[0]["task_index"])
        background().run(check_room(spec.source, task, max(config.generation_batch_size, held_out)))


def _check_enough_tasks(tasks: Tasks, config: Any) -> None:
    needed = config.generation_batch_size // config.num_generations
    if len(tasks.train.rows) < needed:
        raise GymwrightError(
            f"one batch takes {needed} tasks, but there are {len(tasks.train.rows)}; lower the batch size"
        )
