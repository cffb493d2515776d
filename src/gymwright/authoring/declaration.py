"""Reads an `Environment` class once, and rejects the mistakes that show before any episode."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from gymwright.authoring.environment import Environment, overrides, tools_of
from gymwright.authoring.tools import DeclaredTool, tool_mark
from gymwright.core.errors import DeclarationError
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import is_reward
from gymwright.core.tools import ListToolsOutput
from gymwright.grading import Rubric
from gymwright.utils.concurrency import run_in_thread

logger = logging.getLogger(__name__)

# Each hook, and the arguments that it is called with.
_CLASS_HOOKS = {
    "name": (),
    "list_splits": (),
    "list_tasks": ("split",),
    "num_tasks": ("split",),
    "get_task": ("split", "index"),
    "get_task_range": ("split", "start", "stop"),
    "audit_candidates": ("task",),
    "task_resources": ("task",),
}
_EPISODE_HOOKS = {
    "setup": (),
    "get_prompt": (),
    "get_messages": (),
    "list_task_tools": (),
    "score_group": ("candidates",),
    "teardown": (),
}
_AFTER_THE_PROMPT = {"list_task_tools", "grade", "reference", "respond", "score_group", "teardown"}

_RUBRIC_FORM = "a Rubric, or a @classmethod rubric(cls, task) that returns one"


@dataclass(frozen=True)
class Declaration:
    """The tools and hooks that an `Environment` class declares, which all its episodes share."""

    environment: type[Environment]
    toolsets: Sequence[type]
    tools: Mapping[str, DeclaredTool]
    listing: ListToolsOutput
    hooks: frozenset[str]
    """The names of the hooks that the class defines."""
    grade_reads_message: bool
    keeps_thread: bool
    """Whether any sync code runs after the prompt, so that an episode must keep its thread."""
    warn: WarnOnce

    @classmethod
    def of(cls, environment: type[Environment]) -> Self:
        """Read a class, or raise `DeclarationError` if it cannot be played."""
        tools = tools_of(environment)
        known = ("__init__", "grade", "reference", "respond", *_CLASS_HOOKS, *_EPISODE_HOOKS)
        hooks = {hook for hook in known if overrides(environment, hook)}
        grade_reads_message = "grade" in hooks and accepts(bound_hook(environment, "grade", object()), "")
        # A ported environment may have helpers with the names of our own hooks.
        forms = {"grade": ["message"] * grade_reads_message, "reference": [], "respond": ["message"]}
        for hook in sorted(hooks & forms.keys()):
            if not accepts(bound_hook(environment, hook, object()), *forms[hook]):
                form = "reference(self)" if hook == "reference" else f"{hook}(self, message)"
                logger.warning("%s.%s is not used, since the hook is %s", environment.__name__, hook, form)
                hooks.remove(hook)
        late = [getattr(environment, hook) for hook in hooks & _AFTER_THE_PROMPT]
        keeps_thread = not all(map(inspect.iscoroutinefunction, late + [t.method for t in tools.values()]))
        if has_rubric(environment):
            hooks.add("rubric")
            keeps_thread = True  # a database is copied on the thread that opened it
        _check_hooks(environment, hooks)
        _check_rewards(environment)
        _check_complete(environment, hooks, tools)
        listing, toolsets = environment.list_tools(), tuple(environment.toolsets or ())
        for toolset in toolsets:
            if any(
                getattr(member, "_env_tool", False) is True
                for _, member in inspect.getmembers_static(toolset)
            ):
                raise DeclarationError(
                    f"the tools of {toolset.__name__} are marked by the openreward SDK itself, so none would "
                    "be offered; load the environment's file as a target, which gives it gymwright's own"
                )
        return cls(
            environment,
            toolsets,
            tools,
            listing,
            frozenset(hooks),
            grade_reads_message,
            keeps_thread,
            WarnOnce(logger),
        )


def bound_hook(environment: type[Environment], hook: str, instance: object) -> Any:
    """Return a hook bound to `instance`.

    The hook is looked up on the class, so that state such as `self.reference = ...` cannot hide it.
    """
    member = inspect.getattr_static(environment, hook)
    return member.__get__(instance, environment) if hasattr(member, "__get__") else member


def accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Return whether the function's signature allows a call with these arguments."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _check_hooks(environment: type[Environment], hooks: set[str]) -> None:
    """Raise `DeclarationError` if a hook is the wrong kind of method, or takes the wrong arguments."""
    name = environment.__name__
    for hook in _CLASS_HOOKS:
        if not isinstance(inspect.getattr_static(environment, hook), classmethod | staticmethod):
            raise DeclarationError(f"{name}.{hook} must be a @classmethod")
    for hook in ("name", "list_splits"):
        if inspect.iscoroutinefunction(getattr(environment, hook)):
            raise DeclarationError(f"{name}.{hook} must not be async")
    for first, table in (("cls", _CLASS_HOOKS), ("self", _EPISODE_HOOKS)):
        for hook in sorted(hooks & table.keys()):
            method = bound_hook(environment, hook, object())
            is_decorated = hasattr(method, "__wrapped__")  # a decorator may supply arguments
            if not (is_decorated or accepts(method, *table[hook])):
                form = f"{hook}({', '.join([first, *table[hook]])})"
                raise DeclarationError(f"{name}.{hook} takes the wrong arguments; write it as {form}")
    if not accepts(environment.__init__, None, task_spec={}, secrets={}):
        raise DeclarationError(f"{name}.__init__ must take the keywords task_spec and secrets")


def _check_rewards(environment: type[Environment]) -> None:
    name = environment.__name__
    for bound in ("reward_floor", "reward_maximum"):
        if not is_reward(getattr(environment, bound)):
            raise DeclarationError(f"{name}.{bound} must be a finite number")
    if environment.reward_floor >= environment.reward_maximum:
        raise DeclarationError(f"{name}.reward_floor must be below its reward_maximum")
    if not isinstance(environment.dense_rewards, bool):
        raise DeclarationError(f"{name}.dense_rewards must be True or False")


def _check_complete(
    environment: type[Environment], hooks: set[str], tools: Mapping[str, DeclaredTool]
) -> None:
    """Raise `DeclarationError` unless the class has tasks, a prompt and a way to give a reward."""
    name = environment.__name__
    if "list_tasks" not in hooks and not {"num_tasks", "get_task"} <= hooks:
        raise DeclarationError(f"{name} has no tasks: define list_tasks, or num_tasks and get_task")
    if not hooks & {"get_prompt", "get_messages"}:
        raise DeclarationError(f"{name} has no prompt: define the method get_prompt or get_messages")
    if "respond" in hooks and any(tool.terminal for tool in tools.values()):
        raise DeclarationError(f"{name} has respond and a @terminal tool, and only one can take a text turn")
    if not tools and not hooks & {"grade", "respond", "rubric", "score_group"}:
        raise DeclarationError(f"{name} can give no reward: define a @tool, rubric or grade")


def has_rubric(environment: type[Environment]) -> bool:
    """Return whether the class's `rubric` is a `Rubric`, or a class method that makes one.

    A ported environment may use the name for something else, such as a text, a tool or a helper. Raises
    `DeclarationError` for a rubric that is declared wrongly, or that conflicts with `grade` or with the
    reward range.
    """
    member, name = inspect.getattr_static(environment, "rubric"), environment.__name__
    if "rubric" in environment._free_names:
        return False
    if inspect.isfunction(member) and not tool_mark(member) and "Rubric" in member.__code__.co_names:
        raise DeclarationError(
            f"{name}.rubric must be {_RUBRIC_FORM}: it is fixed by the task, before the episode"
        )
    if isinstance(member, classmethod | staticmethod):
        if len(inspect.signature(environment.rubric).parameters) != 1:
            raise DeclarationError(f"{name}.rubric must be {_RUBRIC_FORM}")
    elif not isinstance(member, Rubric):
        return False
    if overrides(environment, "grade"):
        raise DeclarationError(f"{name} has both rubric and grade; make grade one of the rubric's items")
    if environment.reward_maximum != 1 or environment.reward_floor > 0:
        raise DeclarationError(
            f"{name}'s rubric scores from 0 to 1; remove its reward_maximum or reward_floor"
        )
    return True


async def rubric_for(environment: type[Environment], task: JSONObject) -> Rubric:
    """Return the rubric of a task, or raise `DeclarationError` if the class gives an unusable one."""
    made = environment.rubric
    rubric = made if isinstance(made, Rubric) else await run_in_thread(made, deepcopy(task))
    if not isinstance(rubric, Rubric):
        raise DeclarationError(
            f"{environment.__name__}.rubric returned {type(rubric).__name__}, not a Rubric"
        )
    if rubric.subgoals and not environment.dense_rewards:
        raise DeclarationError(
            f"{environment.__name__} pays for sub-goals, so set dense_rewards = True on it"
        )
    return rubric
