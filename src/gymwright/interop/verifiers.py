"""Plays Verifiers tasksets: tools are called in this process, and rewards are read from a trace."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from gymwright.authoring.tools import no_such_tool
from gymwright.core.errors import (
    DeclarationError,
    EnvironmentFailure,
    GymwrightError,
    UnknownTask,
    Unsupported,
)
from gymwright.core.messages import Block, ImageBlock, JSONObject, text_of
from gymwright.core.outcome import Graded, Verdict
from gymwright.core.tools import ToolOutput
from gymwright.core.world import EpisodeRequest, Opening, TaskRef, World
from gymwright.formats.openai_responses import read_prompt
from gymwright.formats.turns import WrittenCall
from gymwright.interop.gym import ForeignGym, add_working_folder_to_path, import_framework
from gymwright.interop.verifiers_release import is_classic_module, needs_older
from gymwright.interop.verifiers_tools import Toolsets
from gymwright.interop.worlds import MALFORMED_ARGUMENTS, WholeTurnWorld
from gymwright.utils.concurrency import run_in_thread

ENDLESS_TASKS = 1000
"""How many tasks an infinite taskset gives by default."""


class VerifiersGym(ForeignGym):
    """A Gym that plays one Verifiers taskset."""

    shared: Toolsets | None = None

    async def _connect(self) -> None:
        if self.settings.data or self.settings.test_data:
            raise DeclarationError("a taskset has its own tasks; if it has a setting `data`, write env.data")
        await run_in_thread(import_framework, "verifiers.v1", "verifiers and the environment")
        taskset, self._tasks = await run_in_thread(self._load)
        self._splits = {"train": _TaskData(self._tasks)}
        first, name = self._tasks[0], self.target.address.rpartition("/")[2].partition("@")[0]
        try:
            self.shared = Toolsets(taskset.toolsets(taskset.config))
            await self.shared.start()
            self.shared_tools = self.shared.specs
            if all(type(task) is type(first) and task.config == first.config for task in self._tasks):
                self.shared_tools = await self._tools_of_first_task()
        except Exception as error:
            raise GymwrightError(f"cannot set up {name}: {type(error).__name__}: {error}") from error
        weights = [getattr(reward, "_vf_weight", 1.0) for reward in first.hooks("reward")]
        weights += [judge.weight for judge in first.config.judges]
        self._describe(
            name,
            digest=self._digest(import_framework("verifiers", "verifiers"), type(first)),
            floor=sum(min(weight, 0.0) for weight in weights),
            maximum=sum(max(weight, 0.0) for weight in weights) or 1.0,
            grades_at_end=True,
            takes_whole_turns=True,
        )

    async def close(self) -> None:
        await super().close()
        shared, self.shared = self.shared, None
        if shared:
            await shared.close()

    def world(self, request: EpisodeRequest) -> World:
        return _VerifiersWorld(self, request.task)

    async def find(self, asked: TaskRef | JSONObject) -> Any:
        """Return Verifiers' own object for a task, or raise `UnknownTask`."""
        if isinstance(asked, TaskRef):
            return self._tasks[await self.locate(*asked)]
        if isinstance(index := asked.get("idx"), int) and await self.task("train", index) == asked:
            return self._tasks[index]
        raise UnknownTask(f"{self.info.name} has no such task: {asked!r:.200}")

    def _load(self) -> tuple[Any, list[Any]]:
        """Load and return the taskset and its tasks. Raises `Unsupported` if it needs what we lack."""
        from verifiers.v1.utils.loaders import load_taskset, taskset_config_type

        name = self.target.address
        add_working_folder_to_path()
        try:
            taskset = load_taskset(taskset_config_type(name)(id=name, **self.target.own_settings))
            if features := _unsupported_features(name, taskset, []):  # before loading, which may download
                raise _unsupported(name, features)
            limit = self.settings.tasks or (None if taskset.bounded else ENDLESS_TASKS)
            tasks = list(taskset.take(limit) if limit else taskset)
            if features := _unsupported_features(name, taskset, tasks):
                raise _unsupported(name, features)
        except GymwrightError:
            raise
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
            raise DeclarationError(f"cannot load the taskset {name}: {problems}") from error
        except Exception as error:
            if is_classic_module(name):
                raise needs_older(name) from error
            cause = error.__cause__ if isinstance(error, ModuleNotFoundError) and error.__cause__ else error
            raise GymwrightError(
                f"cannot load the taskset {name}: {type(cause).__name__}: {cause}"
            ) from error
        if not tasks:
            raise DeclarationError(f"the taskset {name} has no tasks")
        return taskset, tasks

    async def _tools_of_first_task(self) -> Any:
        world = _VerifiersWorld(self, TaskRef("train", 0))
        try:
            return (await world.open(self._tasks[0])).tools
        finally:
            await world.close()


class _TaskData:
    """Presents Verifiers' task objects as JSON tasks."""

    def __init__(self, tasks: list[Any]) -> None:
        self._tasks = tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def __getitem__(self, index: int) -> JSONObject:
        data = self._tasks[index].data
        return dict(data.model_dump(mode="json", exclude_defaults=True, fallback=str))


class _VerifiersWorld(WholeTurnWorld):
    """An episode of one task, which builds the trace that Verifiers' rewards read."""

    def __init__(self, gym: VerifiersGym, asked: TaskRef | JSONObject) -> None:
        self._gym, self._asked = gym, asked
        self._own: Toolsets | None = None

    async def start(self) -> Opening:
        return await self.open(await self._gym.find(self._asked))

    async def open(self, task: Any) -> Opening:
        """Set up a task object and its toolsets, and return its prompt and tools."""
        import verifiers.v1 as vf
        from verifiers.v1.state import state_cls

        self._task, data = task, task.data
        self._trace = vf.Trace(
            task=vf.TraceTask(type=type(task).__name__, data=data, key=task.key, hash=task.hash),
            agent=vf.AgentInfo(config=vf.AgentConfig()),
            state=state_cls(type(task))(),
        )
        await self._hook(task.setup)
        self._own = Toolsets(task.toolsets(task.config))
        await self._own.start(data)
        assert self._gym.shared
        self._toolsets = {spec.name: each for each in (self._gym.shared, self._own) for spec in each.specs}
        specs = [*self._gym.shared.specs, *self._own.specs]
        self._trace.tools = [
            vf.Tool(name=spec.name, description=spec.description, parameters=spec.input_schema)
            for spec in specs
        ]
        prompt = data.model_dump(mode="json", include={"prompt"})["prompt"]
        turns = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
        turns += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for turn in turns:
            self._add(turn)
        self.prompt = read_prompt(turns)
        return Opening(self.prompt, specs)

    async def take_calls(self, text: str, calls: Sequence[WrittenCall]) -> list[ToolOutput]:
        """Run the calls and add them to the trace. A mistaken one is added too, as a reward may count it."""
        if not self._toolsets:
            return [no_such_tool(call.name) for call in calls]
        ids = [f"call_{len(self._trace.nodes)}_{number}" for number in range(len(calls))]
        written = [{"id": call_id, **call.model_dump()} for call_id, call in zip(ids, calls, strict=True)]
        self._add({"role": "assistant", "content": text or None, "tool_calls": written}, sampled=True)
        outputs = []
        for call_id, call in zip(ids, calls, strict=True):
            outputs.append(output := await self._run(call))
            self._add(
                {
                    "role": "tool",
                    "tool_call_id": call_id,
                    "name": call.name,
                    "content": _content(output.blocks),
                }
            )
        return [*outputs[:-1], outputs[-1].model_copy(update={"finished": await self._is_stopped()})]

    async def _run(self, call: WrittenCall) -> ToolOutput:
        if not (toolsets := self._toolsets.get(call.name)):
            return ToolOutput.of(no_such_tool(call.name).text, is_error=True)
        if (arguments := call.input) is None:
            return MALFORMED_ARGUMENTS
        return await toolsets.call(
            call.name, arguments, self._trace, show_errors=self._gym.settings.show_errors
        )

    async def grade(self, message: str, last_call: ToolOutput | None) -> Graded:
        if last_call is None:
            self._add({"role": "assistant", "content": self.as_read(message)}, sampled=True)
        self._trace.stop("agent_completed")
        await self._hook(self._task.finalize)
        await self._task.score(self._trace)
        rewards = self._trace.rewards
        if missing := [name for name, reward in rewards.items() if reward is None]:
            raise EnvironmentFailure(f"the reward {missing[0]} gave no score")
        if not rewards:
            raise EnvironmentFailure("no reward gave a score")
        verdicts = [Verdict(name, reward.score, weight=reward.weight) for name, reward in rewards.items()]
        return Graded(self._trace.reward, verdicts)

    async def close(self) -> None:
        if self._own:
            await self._own.close()

    def _add(self, message: JSONObject, *, sampled: bool = False) -> None:
        from verifiers.v1.graph import MessageNode

        nodes = self._trace.nodes
        nodes.append(MessageNode(parent=len(nodes) - 1 if nodes else None, message=message, sampled=sampled))

    async def _hook(self, hook: Any) -> None:
        from verifiers.v1.utils.decorators import invoke

        await invoke(hook, {"trace": self._trace, "runtime": None})

    async def _is_stopped(self) -> bool:
        """Run the task's stop hooks, and return whether one of them ended the episode."""
        from verifiers.v1.session import call_hook
        from verifiers.v1.trace import Trace

        for stop in self._task.hooks("stop"):
            if await call_hook(stop, {Trace: self._trace}):
                self._trace.stop(stop.__name__)
                return True
        return False


def _content(blocks: Any) -> Any:
    def part(block: Block) -> JSONObject:
        if isinstance(block, ImageBlock):
            return {"type": "image_url", "image_url": {"url": f"data:{block.mimeType};base64,{block.data}"}}
        return {"type": "text", "text": block.text}

    return list(map(part, blocks)) if any(isinstance(b, ImageBlock) for b in blocks) else text_of(blocks)


def _unsupported(name: str, features: list[str]) -> Unsupported:
    return Unsupported(f"the taskset {name} cannot be played here: {'; '.join(features)}")


def _unsupported_features(name: str, taskset: Any, tasks: Sequence[Any]) -> list[str]:
    """Describe each thing that the taskset or its tasks need and that we do not provide.

    Verifiers itself would silently skip a reward whose needs are not met.
    """
    features, examined = list(_package_features(name, taskset)), set()
    for task in tasks:
        if (kind := (type(task), id(task.config))) not in examined:
            examined.add(kind)
            features += _task_features(task)
        if task.data.image:
            features.append("its tasks run in a container")
        if task.data.prompt is None:
            features.append("its tasks have no prompt, so a simulated user must speak first")
    return list(dict.fromkeys(features))


def _package_features(name: str, taskset: Any) -> Iterator[str]:
    from verifiers.v1.utils.loaders import default_harness_id, environment_class

    if (environment := environment_class(name)) is not environment_class(""):
        yield f"its own {environment.__name__} runs the rollouts"
    if default_harness_id(name) != default_harness_id(""):
        yield "it brings a harness of its own"
    yield from _toolset_features(taskset.toolsets(taskset.config))


def _task_features(task: Any) -> Iterator[str]:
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
    yield from _toolset_features(task.toolsets(task.config))


def _toolset_features(toolsets: Sequence[Any]) -> Iterator[str]:
    for toolset in toolsets:
        runtime = getattr(getattr(toolset.config, "runtime", None), "type", "subprocess")
        if getattr(toolset.config, "url", None):
            yield f"its tools {type(toolset).__name__} are on another server"
        elif runtime != "subprocess":
            yield f"its tools {type(toolset).__name__} need a {runtime} runtime"


def _reads(function: Any, variable: str) -> bool:
    """Return whether a function uses one of its variables.

    Many hooks take a runtime only because the method that they override does.
    """
    for instruction in dis.get_instructions(inspect.unwrap(function)):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "MAKE_CELL")) and variable in names:
            return True
    return False
