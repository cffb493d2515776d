"""A progress bar in place of the trainer's pages of metrics."""

import sys
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.utils import logging as transformers_logging

from gymwright.trl import ranks
from gymwright.trl.training.report import mean_and_invalid_share


def quieten_other_ranks() -> None:
    """What Transformers says as it loads and saves a model is the same on each."""
    if not ranks.is_main():
        transformers_logging.disable_progress_bar()
        transformers_logging.set_verbosity_error()


class ProgressBar(TrainerCallback):  # type: ignore[misc]
    """On standard error. Where that is not a terminal, one line for each logged step."""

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
