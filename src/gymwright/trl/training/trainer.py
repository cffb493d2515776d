"""A plan's `GRPOTrainer`."""

from collections.abc import Callable
from typing import Any

from safetensors import SafetensorError
from trl import GRPOTrainer

from gymwright.core.errors import GymwrightError, one_line
from gymwright.trl.curriculum import SignalSampler
from gymwright.trl.dataset import Row, dataset_of
from gymwright.trl.harnessed import Harnessed
from gymwright.trl.mix import Mix
from gymwright.trl.rewards import Rewards
from gymwright.trl.training.agreement import check_alike
from gymwright.trl.training.model import lora_config
from gymwright.trl.training.plan import Plan
from gymwright.trl.training.tally import Tally
from gymwright.trl.training.tasks import Tasks


def make_trainer(
    plan: Plan, config: Any, processor: Any, tasks: Tasks, transform: Callable[[Rewards], Rewards] | None
) -> tuple[Any, Tally]:
    """And its reward function, which counts the rollouts."""

    def rows_of(mix: Mix) -> list[Row]:
        return mix.rows if plan.harness is None else Harnessed.rows_of(mix)

    rows, playing = rows_of(tasks.train), _way_of_playing(plan, tasks.train)
    sampler = SignalSampler(rows, config.seed) if plan.favour_signal else None
    tally = Tally(tasks.held_out_samples(config), transform, sampler)
    try:
        trainer = GRPOTrainer(
            model=plan.model,
            args=config,
            processing_class=processor,
            peft_config=lora_config(plan),
            train_dataset=sampler.dataset if sampler else dataset_of(rows),
            eval_dataset=dataset_of(rows_of(tasks.held_out)) if tasks.held_out else None,
            reward_funcs=tally,
            **playing,
        )
    except SafetensorError as error:
        raise GymwrightError(
            f"the weights of {plan.model} are damaged ({error}); fetch them again"
        ) from error
    except (ImportError, OSError, ValueError) as error:
        raise GymwrightError(f"cannot set the trainer up: {one_line(error)}") from error
    return trainer, tally


def _way_of_playing(plan: Plan, mix: Mix) -> dict[str, Any]:
    if plan.harness is not None:
        return {"rollout_func": Harnessed(mix, **plan.harness).rollout_func}
    check_alike("tools", [factory.tool_names for factory in mix.environment_factory.values()])
    return {"environment_factory": mix.environment_factory}
