"""What can be played, but may not do what its author or its user expects."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gymwright.sandbox import SandboxSpec
from gymwright.tasks.config import TaskConfig, unknown_keys
from gymwright.tasks.layout import Layout
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.task import Step


def oddities(
    folder: Path,
    config: TaskConfig,
    spec: SandboxSpec,
    steps: Sequence[Step],
    options: TaskOptions,
    withheld: Collection[str],
) -> Iterator[str]:
    for key in unknown_keys(config):
        yield f"task.toml has the unknown key {key}"
    for name, meant in Layout(folder).misspelt():
        yield f"{name} is not used (did you mean {meant}?)"
    for name in sorted(withheld):
        yield f"${{{name}}} is left unset; pass --allow-env {name} to give the task this machine's value"
    if steps[0].grading.hand_over == "stacked":
        yield 'hand_over = "stacked" is weak: the grader runs programs that the agent could replace'
    if spec.network.mode == "open" and not options.network:
        yield "the agent's network is open, as the task asks; --network none closes it"
    if spec.image.is_host and (folder / "environment/Dockerfile").exists():
        yield "the Dockerfile is not run on the host image; all of environment/ is copied in"
    if config.gymwright.packages and not spec.image.is_host and not options.image:
        yield "[gymwright] packages is for the host image, and is not used"
    unlisted = {path.name for path in folder.glob("steps/*/")} - {step.name for step in config.steps}
    for name in sorted(unlisted):
        yield f"steps/{name} is not played, since task.toml does not list it under [[steps]]"
    sent = {part for step in steps for part in (*step.grading.tests, step.solution) if part}
    for link in (path for part in sorted(sent) for path in part.rglob("*") if _leads_out(path, part)):
        yield f"{link.relative_to(folder)} links out of its folder, so in the sandbox it leads nowhere"


def _leads_out(path: Path, folder: Path) -> bool:
    if not path.is_symlink() or (target := path.readlink()).is_absolute():
        return False
    return not Path(os.path.normpath(path.parent / target)).is_relative_to(folder)
