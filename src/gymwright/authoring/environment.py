"""The class that authors subclass."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, ClassVar, TypeAlias, TypeVar

from gymwright.authoring.tools import DeclaredTool, check_at_definition, collect_tools, tool_mark
from gymwright.core.errors import DeclarationError, Unsupported
from gymwright.core.gym import Candidate, Resources, Split
from gymwright.core.messages import (
    SUPPORTED_MESSAGE_BLOCK_TYPES,
    Blocks,
    JSONObject,
    Message,
    flatten,
    user_turn,
)
from gymwright.core.outcome import GroupCandidate, GroupScore, Outcome
from gymwright.core.tools import ListToolsOutput, TerminalToolSpec, ToolCall, ToolOutput
from gymwright.utils.concurrency import EpisodeThread, run_in_thread

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]

MAX_GENERATED_TASKS = 1_000_000


class Environment:
    """The base class of an environment: tasks, a prompt and tools. Each episode gets its own instance.

    Define `list_tasks`, `get_prompt` and a `@tool`, `rubric` or `grade`. Hooks may be sync or async, except
    `name` and `list_splits`. Any exception but `ToolError` makes the episode invalid.
    """

    toolsets: ClassVar[Sequence[type]] = ()
    reward_floor: ClassVar[float] = 0.0
    """The lowest possible reward. An episode that earns no reward gets this one."""
    reward_maximum: ClassVar[float] = 1.0
    """The highest reward, which the reference must earn."""
    dense_rewards: ClassVar[bool] = False
    """Whether step rewards add up. Otherwise the last one counts."""
    rubric: Any = None
    """A `Rubric`, or a class method `rubric(cls, task)` that returns one. Its score is the reward."""

    episode_seed: int | None = None
    """The seed for all randomness, which the rollouts of a group share. It is set before `__init__`."""

    _free_names: ClassVar[frozenset[str]] = frozenset()
    """Hooks that a subclass does not have, so that its members of those names are its own."""
    _listed_tasks: ClassVar[dict[str, list[JSONObject]]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._listed_tasks = {}
        check_at_definition(_tool_owners(cls), _HOOKS)

    def __init__(self, task_spec: JSONObject | None = None, secrets: Mapping[str, str] | None = None) -> None:
        self.task_spec: JSONObject = {} if task_spec is None else task_spec
        if secrets is not None or not hasattr(self, "secrets"):
            self.secrets = dict(secrets or {})

    @classmethod
    def name(cls) -> str:
        """Return the name under which the environment is served and stored, once it is lower-cased."""
        return cls.__name__

    # Tasks

    @classmethod
    def list_splits(cls) -> Sequence[Split | str]:
        """Return the splits, or just their names. There must be at least one."""
        return ["train"]

    @classmethod
    def list_tasks(cls, split: str) -> MaybeAwaitable[Iterable[JSONObject]]:
        """Return the tasks of a split, each a JSON object.

        The result is cached. Where there are too many tasks to list, define `num_tasks` and `get_task`
        instead.
        """
        raise NotImplementedError(f"{cls.__name__} does not list its tasks")

    @classmethod
    async def num_tasks(cls, split: str) -> int:
        """Return the number of tasks in a split."""
        return len(await _listed(cls, split))

    @classmethod
    async def get_task(cls, split: str, index: int) -> JSONObject:
        """Return the task at an index of a split."""
        return (await _listed(cls, split))[index]

    @classmethod
    async def get_task_range(
        cls, split: str, start: int | None = None, stop: int | None = None
    ) -> list[JSONObject]:
        """Return a slice of a split's tasks.

        Raises `Unsupported` if tasks are made on demand and more than `MAX_GENERATED_TASKS` are asked for.
        """
        whole_list = start is None and stop is None and overrides(cls, "list_tasks")
        if whole_list or not overrides(cls, "get_task"):
            with suppress(NotImplementedError):
                return (await _listed(cls, split))[start:stop]
        indices = range(await run_in_thread(cls.num_tasks, split))[start:stop]
        if indices.stop - indices.start > MAX_GENERATED_TASKS:
            raise Unsupported(f"tasks are made on demand; ask for at most {MAX_GENERATED_TASKS:,} at a time")
        with closing(EpisodeThread()) as worker:
            return [await worker.run(cls.get_task, split, index) for index in indices]

    @classmethod
    def audit_candidates(cls, task: JSONObject) -> MaybeAwaitable[Iterable[Candidate]]:
        """Return submissions whose rewards are known, for `gymwright audit` to check."""
        return ()

    @classmethod
    def task_resources(cls, task: JSONObject) -> MaybeAwaitable[Resources | None]:
        """Return what Ray reserves for each episode of this task. With None, episodes share actors."""
        return None

    # One episode

    def setup(self) -> MaybeAwaitable[None]:
        """Prepare the episode's state. This runs before the prompt is made."""
        return None

    def teardown(self) -> MaybeAwaitable[None]:
        """Free the episode's resources.

        This runs once and last, even if `setup` failed, and never while a tool is running.
        """
        return None

    def get_prompt(self) -> MaybeAwaitable[str | Blocks]:
        """Return the instruction for the agent. This runs once, before any tool."""

        async def from_messages() -> Blocks:
            return flatten(await run_in_thread(self.get_messages))

        return from_messages() if overrides(type(self), "get_messages") else ""

    def get_messages(self) -> MaybeAwaitable[Sequence[Message]]:
        """Return a prompt of several turns. Define this in place of `get_prompt`."""

        async def from_prompt() -> list[Message]:
            return [user_turn(await run_in_thread(self.get_prompt))]

        return from_prompt() if overrides(type(self), "get_prompt") else []

    @classmethod
    def list_tools(cls) -> ListToolsOutput:
        """Return the tools that every task has."""
        tools = tools_of(cls).values()
        return ListToolsOutput(
            tools=[tool.spec for tool in tools if tool.shared and not tool.terminal],
            terminal_tool=next((tool.terminal_spec for tool in tools if tool.terminal), None),
            supports_score_group=overrides(cls, "score_group"),
            message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES,
        )

    @classmethod
    def terminal_tool(cls) -> TerminalToolSpec | None:
        """Return the spec of the `@terminal` tool, or None if there is none."""
        return cls.list_tools().terminal_tool

    @classmethod
    def is_assistant_message_final(cls) -> bool:
        """Return whether a plain message from the model goes to a `@terminal` tool."""
        return cls.terminal_tool() is not None

    def list_task_tools(self) -> MaybeAwaitable[ListToolsOutput | Sequence[str]]:
        """Return the names or specs of the `@tool(shared=False)` tools that this task has."""
        return ListToolsOutput(tools=[])

    def respond(self, message: str) -> MaybeAwaitable[str | ToolOutput]:
        """Answer a turn in which the agent calls no tool, as a user would. Otherwise that ends the episode.

        A `ToolOutput` with `finished=True` ends it, and `message` is then graded as the final message.
        """
        raise NotImplementedError

    def grade(self, message: str) -> MaybeAwaitable[float | Outcome | None]:
        """Return the reward for the state that the agent left, or None to go by the step rewards.

        `message` is the agent's final message, or "". This is not called if a finishing tool call gave a
        reward. It is retried once if it raises, so it should only read the state.
        """
        return None

    def reference(self) -> Iterable[ToolCall | str] | AsyncIterable[ToolCall | str]:
        """Yield the tool calls that earn the highest reward, and then a final message if one is needed.

        With `respond`, every string is a text turn.
        """
        raise NotImplementedError

    def score_group(
        self, candidates: Sequence[GroupCandidate]
    ) -> MaybeAwaitable[Sequence[GroupScore | float]]:
        """Compare rollouts of this task with one another, and return one score for each, in order."""
        raise NotImplementedError


# Four are left free: ORS has no such hooks, and its environments name tools so.
_HOOKS = frozenset(vars(Environment)) - {"grade", "reference", "respond", "rubric"}


def tools_of(environment: type[Environment]) -> dict[str, DeclaredTool]:
    """Return the tools of an environment and its toolsets by name, or raise `DeclarationError`."""
    return collect_tools(_tool_owners(environment), _HOOKS)


def overrides(environment: type[Environment], hook: str) -> bool:
    """Return whether the class defines its own version of a hook. A tool of that name does not count."""
    member = inspect.getattr_static(environment, hook)
    is_method = callable(getattr(environment, hook)) and hook not in environment._free_names
    return is_method and member is not vars(Environment)[hook] and not tool_mark(member)


def _tool_owners(environment: type[Environment]) -> list[type]:
    if not isinstance(environment.toolsets or (), Sequence):
        raise DeclarationError(f"{environment.__name__}.toolsets must be a list of classes")
    return [environment, *(environment.toolsets or ())]


async def _listed(environment: type[Environment], split: str) -> list[JSONObject]:
    """Return the cached result of `list_tasks`, or raise `DeclarationError` if it is no list of dicts."""
    cache = environment._listed_tasks
    if split not in cache:
        rule = f"{environment.__name__}.list_tasks must return a list of dicts"
        given = await run_in_thread(environment.list_tasks, split)
        if given is None or isinstance(given, str | Mapping):
            raise DeclarationError(f"{rule}, not {type(given).__name__}")
        tasks = await run_in_thread(list, given)
        for task in tasks:
            if not isinstance(task, Mapping):
                raise DeclarationError(f"{rule}, not of {type(task).__name__}")
        cache.setdefault(split, tasks)
    return cache[split]
