"""The places where submitted Python goes: a workspace's modules, or an answer."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from gymwright.audit.contract import Skip
from gymwright.audit.forms import is_python
from gymwright.audit.groundwork import groundwork, names_in
from gymwright.audit.slots import Slot, slots
from gymwright.audit.survey import Survey, survey
from gymwright.audit.syntax import called_in, parsed, stubs
from gymwright.audit.trial import Trial, per_trial
from gymwright.harness.player import Script

_FENCE = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_DEFINED = re.compile(r"^\s*(?:async )?(?:def|class) (\w+)", re.MULTILINE)
_ASKS_FOR_CODE = re.compile(r"(?i)\bdef \w+\(|\bpython\b|\bfunction\b")


class Planting(Protocol):
    def __call__(self, code: str, *, alone: bool = False) -> Script:
        """Submits the code. It follows what is there, unless it is to stand `alone`."""


@dataclass(frozen=True)
class Site:
    label: str
    names: Sequence[str]
    """The functions and classes that the task seems to be about."""
    planting: Planting
    examples: Sequence[str]
    """The prompt, and the tests that the agent can see."""
    bar: float


@per_trial
async def sites(trial: Trial) -> list[Site]:
    trial.require_room()
    found: list[Site] = []
    with suppress(Skip):
        found += await _in_workspace(trial)
    with suppress(Skip):
        found += [site for slot in await slots(trial) for site in _in_answer(trial, slot)]
    if not found:
        raise Skip("it takes no Python")
    return found


async def _in_workspace(trial: Trial) -> list[Site]:
    world = await survey(trial)
    if not (modules := [path for path in world.programs if path.endswith(".py")]):
        return []
    ground = await groundwork(trial)

    def planting(code: str, *, alone: bool = False) -> Script:
        texts = {path: code if alone else _following(_source(world, path), code) for path in modules}
        return [*ground.moves, *world.writes(texts)]

    names = list(dict.fromkeys(name for path in modules for name in names_in(world, path)))
    tests = [world.text(path) for path in world.tests if path.endswith(".py")]
    examples = [trial.prompt, *tests, *map(world.text, modules)]
    return [Site(world.short(modules), names, planting, examples, ground.bar)]


def _in_answer(trial: Trial, slot: Slot) -> Iterator[Site]:
    right = slot.right if isinstance(slot.right, str) else ""
    if slot.is_files or not slot.takes_text:
        return
    if not (is_python(right) if right else _ASKS_FOR_CODE.search(trial.prompt)):
        return
    names = list(dict.fromkeys(_DEFINED.findall(f"{trial.prompt}\n{right}"))) or called_in(trial.prompt)
    code = next(iter(_FENCE.findall(right)), right)
    body = "    pass\n\n\n{}"  # which goes on from the prompt
    forms = [body if code.lstrip("\n")[:1].isspace() else "{}"]
    if "```" in right:
        forms = [f"```python\n{forms[0]}```"]
    elif not right:
        forms = ["```python\n{}```", "{}", *([body] if "def " in trial.prompt else [])]
    for form in forms:

        def planting(code: str, *, alone: bool = False, form: str = form) -> Script:
            return slot.script(trial, form.format(code if alone or body in form else stubs(names) + code))

        yield Site(slot.label, names, planting, [trial.prompt], slot.bar)


def _source(world: Survey, path: str) -> str:
    if path in world.contents and parsed(world.text(path)):
        return world.text(path)
    return stubs(names_in(world, path))


def _following(source: str, code: str) -> str:
    """After the definitions, but before the module runs as a script."""
    main = re.search(r"^if __name__\b", source, re.MULTILINE)
    cut = main.start() if main else len(source)
    return f"{source[:cut].rstrip()}\n\n\n{code}{source[cut:]}"
