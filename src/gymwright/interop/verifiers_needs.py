"""What a Verifiers taskset needs that we do not give. Verifiers would skip such a reward in silence."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from typing import Any


def unmet_needs(name: str, taskset: Any, tasks: Sequence[Any]) -> list[str]:
    needs, examined = list(_of_package(name, taskset)), set()
    for task in tasks:
        if (kind := (type(task), id(task.config))) not in examined:
            examined.add(kind)
            needs += _of_task(task)
        if task.data.image:
            needs.append("its tasks run in a container")
        if task.data.prompt is None:
            needs.append("its tasks have no prompt, so a simulated user must speak first")
    return list(dict.fromkeys(needs))


def _of_package(name: str, taskset: Any) -> Iterator[str]:
    from verifiers.v1.utils.loaders import default_harness_id, environment_class

    if (environment := environment_class(name)) is not environment_class(""):
        yield f"its own {environment.__name__} runs the rollouts"
    if default_harness_id(name) != default_harness_id(""):
        yield "it brings a harness of its own"
    yield from _of_toolsets(taskset.toolsets(taskset.config))


def _of_task(task: Any) -> Iterator[str]:
    from verifiers.v1 import Task, Trace
    from verifiers.v1.session import hook_boundary
    from verifiers.v1.utils.decorators import discover_decorated

    rewards = {reward.__name__: reward for reward in task.hooks("reward")}
    rewards |= {judge.reward_name: judge.score for judge in task.plugged_judges()}
    if not rewards and type(task).score is Task.score:
        yield "it has no reward"
    # A reward may read a metric, so one that is skipped would pass for a low score.
    signals = {f"reward {name}": reward for name, reward in rewards.items()}
    signals |= {f"metric {metric.__name__}": metric for metric in task.hooks("metric")}
    for name, signal in signals.items():
        runtime = inspect.signature(signal).parameters.get("runtime")
        if runtime and (runtime.default is inspect.Parameter.empty or _reads(signal, "runtime")):
            yield f"its {name} needs a runtime"
    for hook in (task.setup, task.finalize):
        if _reads(hook, "runtime"):
            yield f"its {hook.__name__} needs a runtime"
    if task.NEEDS_CONTAINER:
        yield "its tasks run in a container"
    stops = [stop for stop in task.hooks("stop") if hook_boundary(stop, allow_trace=True) is not Trace]
    for hook in (*discover_decorated(task, "intercept"), *stops):
        yield f"its hook {hook.__name__} sits between the model and the harness"
    yield from _of_toolsets(task.toolsets(task.config))


def _of_toolsets(toolsets: Sequence[Any]) -> Iterator[str]:
    for toolset in toolsets:
        runtime = getattr(getattr(toolset.config, "runtime", None), "type", "subprocess")
        if getattr(toolset.config, "url", None):
            yield f"its tools {type(toolset).__name__} are on another server"
        elif runtime != "subprocess":
            yield f"its tools {type(toolset).__name__} need a {runtime} runtime"


def _reads(function: Any, variable: str) -> bool:
    """Many hooks take a runtime only because the method that they override does."""
    for instruction in dis.get_instructions(inspect.unwrap(function)):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "MAKE_CELL")) and variable in names:
            return True
    return False
