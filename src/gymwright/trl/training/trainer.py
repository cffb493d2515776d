"""A plan's `GRPOTrainer`, with its reward function and its progress bar."""

import os
import sys
from collections.abc import Callable
from typing import Any

from huggingface_hub import is_offline_mode
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from safetensors import SafetensorError
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.utils import logging as transformers_logging
from trl import GRPOTrainer

from gymwright.core.errors import GymwrightError, one_line
from gymwright.distributed import ranks
from gymwright.rollouts.connection import FinalRollout
from gymwright.trl.dataset import Row, SignalSampler, dataset_of
from gymwright.trl.harnessed import Harnessed
from gymwright.trl.rewards import Rewards, environment_reward
from gymwright.trl.sampling import check_correction
from gymwright.trl.spec import Mix
from gymwright.trl.training.agreement import check_alike
from gymwright.trl.training.config import lora_config
from gymwright.trl.training.drawing import training_dataset
from gymwright.trl.training.plan import Plan
from gymwright.trl.training.prefetch import PrefetchTasks
from gymwright.trl.training.report import mean_and_invalid_share
from gymwright.trl.training.tasks import TrainingTasks
from gymwright.utils.background import background


def make_trainer(
    plan: Plan,
    config: Any,
    processor: Any,
    tasks: TrainingTasks,
    transform: Callable[[Rewards], Rewards] | None,
) -> tuple[Any, "RewardMetrics"]:
    """Return the trainer, and its reward function, which counts rollouts. Raises `GymwrightError`."""

    def rows_of(mix: Mix) -> list[Row]:
        return mix.rows if plan.harness is None else Harnessed.rows_of(mix)

    rows, playing = rows_of(tasks.train), _rollout_arguments(plan, tasks.train)
    sampler = SignalSampler(rows, config.seed) if plan.favour_signal else None
    metrics = RewardMetrics(tasks.held_out_samples(config), transform, sampler)
    if is_offline_mode():  # on a GPU, transformers would fail for want of its optional kernels from the Hub
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
    try:
        trainer = GRPOTrainer(
            model=plan.model,
            args=config,
            processing_class=processor,
            peft_config=lora_config(plan),
            train_dataset=training_dataset(rows, sampler, tasks.screens, config),
            eval_dataset=dataset_of(rows_of(tasks.held_out)) if tasks.held_out else None,
            reward_funcs=metrics,
            **playing,
        )
    except SafetensorError as error:
        raise GymwrightError(
            f"the weights of {plan.model} are damaged ({error}); fetch them again"
        ) from error
    except (ImportError, OSError, ValueError) as error:
        remedy = " USE_HUB_KERNELS=NO trains without them." * ("kernels" in str(error).lower())
        raise GymwrightError(f"cannot set the trainer up: {one_line(error)}{remedy}") from error
    check_correction(trainer)
    trainer.add_callback(PrefetchTasks(trainer, tasks.train, rows))
    return trainer, metrics


def _rollout_arguments(plan: Plan, mix: Mix) -> dict[str, Any]:
    if plan.harness is not None:
        return {"rollout_func": Harnessed(mix, **plan.harness).rollout_func}
    check_alike("tools", [factory.tool_names for factory in mix.environment_factory.values()])
    return {"environment_factory": mix.environment_factory}


class RewardMetrics:
    """The environment's reward function, logging what the report needs. Metrics are kept in checkpoints."""

    __name__ = "environment"

    def __init__(
        self,
        held_out_samples: int,
        transform: Callable[[Rewards], Rewards] | None,
        sampler: SignalSampler | None,
    ) -> None:
        self.rollouts = self.invalid = 0
        self._held_out_samples, self._transform, self._sampler = held_out_samples, transform, sampler
        self._waited = background().waited

    def __call__(self, log_metric: Callable[[str, float], None], **batch: Any) -> Rewards:
        if is_harnessed := "harness_reward" in batch:
            rewards = Harnessed.reward_funcs(log_metric=log_metric, **batch)
            finals = list(map(FinalRollout, batch["rollout"], batch["group_score"], rewards))
        else:
            rewards = environment_reward(log_metric=log_metric, **batch)
            finals = [adapter._final for adapter in batch["environments"]]
        if self._sampler:
            self._sampler.observe(batch, rewards)
        reported = ranks.gather_batch([final.reported_reward for final in finals])
        if is_harnessed:  # `environment_reward` logs this itself
            log_metric("environment/invalid_share", reported.count(None) / len(reported))
        self._count(reported, log_metric)
        return self._transform(rewards) if self._transform else rewards

    def _count(self, rewards: Rewards, log_metric: Callable[[str, float], None]) -> None:
        graded = [reward for reward in rewards if reward is not None]
        self.rollouts += len(rewards)
        self.invalid += len(rewards) - len(graded)
        earlier, self._waited = self._waited, background().waited
        log_metric("environment/total", sum(graded))
        log_metric("environment/graded", len(graded))
        log_metric("environment/rollouts", len(rewards))
        log_metric("environment/held_out_samples", self._held_out_samples)
        log_metric("environment/wait_seconds", self._waited - earlier)


def silence_other_ranks() -> None:
    """Let only the main rank show what Transformers says as it loads and saves a model."""
    if not ranks.is_main():
        transformers_logging.disable_progress_bar()
        transformers_logging.set_verbosity_error()


class ProgressBar(TrainerCallback):  # type: ignore[misc]
    """A progress bar on standard error. With no terminal, it prints a line for each logged step."""

    def __init__(self, trainer: Any) -> None:
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(self)
        self._console = Console(file=sys.stderr, quiet=not trainer.is_world_process_zero())
        description, bar, _, remaining = Progress.get_default_columns()
        columns = (description, bar, MofNCompleteColumn(), remaining, TextColumn("{task.fields[note]}"))
        live = self._console.is_terminal and not trainer.args.disable_tqdm
        self.display = Progress(*columns, console=self._console, disable=not live)
        self._training = self.display.add_task("training", total=None, note="")
        self._evaluating = self.display.add_task("held-out", total=None, note="", visible=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.display.update(self._training, total=state.max_steps, completed=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.display.update(self._training, completed=state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, eval_dataloader: Any, **_: Any) -> None:
        self.display.update(self._evaluating, total=len(eval_dataloader), advance=1, visible=True)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.display.reset(self._evaluating, visible=False, note="")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        step = f"step {state.global_step}/{state.max_steps}"
        if "eval_environment/graded" in logs:
            self._console.print(f"{step}  held-out {_summary(logs, 'eval_')}", highlight=False)
        elif "environment/graded" in logs:
            self.display.update(self._training, note=_summary(logs, ""))
            if self.display.disable:
                self._console.print(f"{step}  {_summary(logs, '')}", highlight=False)


def _summary(logs: dict[str, Any], prefix: str) -> str:
    mean, invalid_share = mean_and_invalid_share(logs, prefix)
    return f"reward {'none' if mean is None else format(mean, '.2f')}  invalid {invalid_share:.0%}"
