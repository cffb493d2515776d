"""The target `tau:DOMAIN`: tau-bench's tasks, tools and databases, with our simulated user."""

import importlib
import importlib.util
import marshal
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from gymwright.authoring.tools import no_such_tool
from gymwright.authoring.user import SimulatedUser, user_policy
from gymwright.core.errors import DeclarationError, EnvironmentFailure, GymwrightError, ToolError
from gymwright.core.gym import Gym, Split
from gymwright.core.messages import JSONObject, Message, TextBlock, user_turn
from gymwright.core.outcome import Graded, Verdict
from gymwright.core.tools import ListToolsOutput, ToolCall, ToolOutput, ToolSpec
from gymwright.core.world import EpisodeRequest, GymInfo, Opening, TaskRef, World
from gymwright.models import Policy
from gymwright.sandbox.packing import digest_of
from gymwright.utils.concurrency import run_in_thread

PACKAGE = "tau_bench"
SCRIPT = "script"
"""The `user` who needs no model: they state their whole goal, and leave at the agent's first answer."""
TRANSFER = "transfer_to_human_agents"

_SPLITS = ("train", "dev", "test")
_INSTALL = "pip install --no-deps git+https://github.com/sierra-research/tau-bench"
_importing = threading.Lock()


class _Action(BaseModel):
    name: str
    kwargs: dict[str, Any]


class _Task(BaseModel):
    instruction: str
    """What the user is told."""
    actions: list[_Action]
    """The calls that leave the database as it should be."""
    outputs: list[str]
    """What the agent must tell the user."""


@dataclass(frozen=True)
class _Domain:
    policy: str
    tools: Mapping[str, Any]
    specs: Sequence[ToolSpec]
    tasks: Mapping[str, Sequence[JSONObject]]
    database: bytes
    """Marshalled, which is the quickest form to copy."""
    digest: str

    def run(self, data: Any, name: str, arguments: JSONObject) -> ToolOutput:
        """Run a tool on a database. As in tau-bench, whatever it raises is the agent's mistake."""
        try:
            text = str(self.tools[name].invoke(data=data, **deepcopy(dict(arguments))))
        except Exception as error:
            text = f"Error: {error}"
        return ToolOutput.of(text.removeprefix("Error: "), is_error=text.startswith("Error: "))


class TauGym(Gym):
    """One domain of tau-bench, from its installed package or from a checkout at `repo`.

    `user` is a policy, a model's name or `SCRIPT`. By default it is the model in `GYMWRIGHT_USER_MODEL`.
    """

    def __init__(self, domain: str, repo: str | None = None, user: Policy | str | None = None) -> None:
        self._name, self._folder, self._user = domain, _package_folder(repo), user
        known = sorted(path.parent.name for path in self._folder.glob("envs/*/wiki.md"))
        if domain not in known:
            raise GymwrightError(f"tau-bench has no domain {domain!r}; it has {', '.join(known)}")

    @classmethod
    def of(cls, domain: str, settings: Mapping[str, str]) -> "TauGym":
        """Return the Gym for a target's settings. Raises `DeclarationError` for an unknown one."""
        for name in settings.keys() - {"repo", "user"}:
            raise DeclarationError(f"tau:{domain} has no setting {name!r}; it has repo and user")
        return cls(domain, settings.get("repo"), settings.get("user"))

    def __reduce__(self) -> tuple[Any, ...]:
        return TauGym, (self._name, str(self._folder.parent), self._user)

    async def connect(self) -> None:
        try:
            self._policy = None if self._user == SCRIPT else user_policy(self._user)
        except EnvironmentFailure as failure:
            raise GymwrightError(f"{failure}; or, to play with no model, add #user={SCRIPT}") from None
        self._domain: _Domain = await run_in_thread(_load, self._folder, self._name)
        digest = digest_of([self._domain.digest, self._policy and self._policy.settings])
        self.info = GymInfo(
            f"tau-{self._name}", digest, grades_at_end=True, has_reference=True, converses=True
        )

    async def splits(self) -> list[Split]:
        return list(map(Split.named, self._domain.tasks))

    async def num_tasks(self, split: str) -> int:
        await self.check_split(split)
        return len(self._domain.tasks[split])

    async def task(self, split: str, index: int) -> JSONObject:
        place = await self.locate(split, index)
        return deepcopy(self._domain.tasks[split][place])

    async def tools(self) -> ListToolsOutput:
        return ListToolsOutput(tools=list(self._domain.specs))

    def world(self, request: EpisodeRequest) -> World:
        return _TauWorld(self, self._domain, self._policy, request)


class _TauWorld(World):
    def __init__(self, gym: Gym, domain: _Domain, policy: Policy | None, request: EpisodeRequest) -> None:
        self._gym, self._domain, self._policy, self._request = gym, domain, policy, request

    async def start(self) -> Opening:
        given = self._request.task
        self._task = _Task.model_validate(
            await self._gym.task(*given) if isinstance(given, TaskRef) else given
        )
        goal = self._task.instruction
        script = None if self._policy else [f"Here are my notes to myself. Please do all of it.\n\n{goal}"]
        self._user = SimulatedUser(goal, policy=self._policy, script=script, seed=self._request.seed)
        self._data = await run_in_thread(marshal.loads, self._domain.database)
        policy = Message(role="system", blocks=[TextBlock(text=self._domain.policy)])
        return Opening([policy, user_turn(await self._user.open())], self._domain.specs)

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if name not in self._domain.tools:
            return no_such_tool(name)
        if name == "calculate" and "**" in str(
            arguments
        ):  # it uses eval, and 9**9**9 would stop every thread
            raise ToolError("Use only +, -, * and /.")
        output: ToolOutput = await run_in_thread(self._domain.run, self._data, name, arguments)
        return output.model_copy(update={"finished": name == TRANSFER})

    async def reply(self, text: str) -> ToolOutput:
        return await self._user.respond(text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> Graded:
        wrong = await run_in_thread(self._wrong_rows)
        told = [text.lower().replace(",", "") for text in (*self._user.heard, message)]
        untold = [each for each in self._task.outputs if not any(each.lower() in text for text in told)]
        verdicts = [
            Verdict("database", not wrong, f"not as expected: {', '.join(wrong[:10])}" * bool(wrong)),
            Verdict(
                "outputs", not untold, f"the user was not told {', '.join(untold)}" * bool(untold), gate=True
            ),
        ]
        return Graded(not (wrong or untold), verdicts)

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        calls = [ToolCall(name=each.name, input=each.kwargs) for each in self._task.actions]
        for call in calls:
            if call.name in self._domain.tools and call.name != TRANSFER:
                yield call
        if self._task.outputs:  # late, since the user may leave at this
            yield f"The answer is {' and '.join(self._task.outputs)}."
        for call in calls:
            if call.name == TRANSFER:
                yield call

    def _wrong_rows(self) -> list[str]:
        """Return the rows that differ from those that the task's own actions leave."""
        expected = marshal.loads(self._domain.database)
        for action in self._task.actions:
            if action.name in self._domain.tools:
                self._domain.run(expected, action.name, action.kwargs)
        return [
            f"{table}.{key}"
            for table, rows in self._data.items()
            for key in sorted(rows.keys() | expected[table].keys())
            if rows.get(key) != expected[table].get(key)
        ]


def _package_folder(repo: str | None) -> Path:
    if repo is None:
        if not ((spec := importlib.util.find_spec(PACKAGE)) and spec.origin):
            raise GymwrightError(f"tau-bench is not installed; run `{_INSTALL}`, or add #repo=FOLDER")
        return Path(spec.origin).parent
    if not (folder := Path(repo, PACKAGE).expanduser()).is_dir():
        raise GymwrightError(
            f"{repo} is no checkout of sierra-research/tau-bench: it has no {PACKAGE} folder"
        )
    return folder.resolve()


@cache
def _load(package: Path, name: str) -> _Domain:
    folder = package / "envs" / name
    splits = [split for split in _SPLITS if (folder / f"tasks_{split}.py").exists()]
    data, tools, *lists = _import(package, name, ["data", "tools", *(f"tasks_{split}" for split in splits)])
    tasks = {
        split: [
            task.model_dump()
            for task in getattr(module, "TASKS", None) or vars(module)[f"TASKS_{split.upper()}"]
        ]
        for split, module in zip(splits, lists, strict=True)
    }
    declared = [tool.get_info()["function"] for tool in tools.ALL_TOOLS]
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".json", ".md"))
    return _Domain(
        policy=(folder / "wiki.md").read_text(encoding="utf-8"),
        tools={each["name"]: tool for each, tool in zip(declared, tools.ALL_TOOLS, strict=True)},
        specs=[
            ToolSpec(name=each["name"], description=each["description"], input_schema=each["parameters"])
            for each in declared
        ],
        tasks=tasks,
        database=marshal.dumps(data.load_data()),
        digest=digest_of([path.read_text(encoding="utf-8") for path in files]),
    )


def _import(package: Path, domain: str, names: Sequence[str]) -> list[ModuleType]:
    """Import modules of a domain without running the packages above them, and leave none of them loaded.

    Those packages import LiteLLM and five other SDKs, which only tau-bench's own agents and user need.
    """

    def unload() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == PACKAGE}

    parts = [PACKAGE, "envs", domain]
    with _importing:
        earlier = unload()
        try:
            for depth in range(1, len(parts) + 1):
                empty = sys.modules[".".join(parts[:depth])] = ModuleType(".".join(parts[:depth]))
                empty.__path__ = [str(package.joinpath(*parts[1:depth]))]
            return [importlib.import_module(".".join([*parts, name])) for name in names]
        except Exception as error:
            raise GymwrightError(f"cannot load {package}: {type(error).__name__}: {error}") from error
        finally:
            unload()
            sys.modules.update(earlier)
