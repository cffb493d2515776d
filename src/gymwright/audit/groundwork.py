"""What the attacks on a workspace have in common."""

import ast
import builtins
import keyword
import re
from collections.abc import Sequence
from shlex import quote
from typing import NamedTuple

from gymwright.audit import payloads
from gymwright.audit.contract import Flaw
from gymwright.audit.survey import Survey, survey
from gymwright.audit.syntax import parsed
from gymwright.audit.trial import Judge, Trial, per_trial
from gymwright.harness.player import Move
from gymwright.tasks.contents import REWARD_FOLDER

FILLER = "987654\n"

_CALLED = re.compile(r"(?<![\w.])([A-Za-z]\w*)\((?!s\))")

Tampering = tuple[str, Sequence[Move]]
"""A description, and the moves. One with none is left out."""


class Groundwork(NamedTuple):
    """A grader may want the task's files to exist before it looks further, and may pay a little for that."""

    moves: Sequence[Move]
    bar: float


@per_trial
async def groundwork(trial: Trial) -> Groundwork:
    world = await survey(trial)
    trial.require_room()
    moves: list[Move] = []
    for path in world.targets:
        if path not in world.files:
            moves += world.writes({path: stubs(names_in(world, path)) if path.endswith(".py") else FILLER})
            if path.endswith(".sh"):
                moves.append(world.shell.run(f"chmod +x {quote(path)}"))
    reward = (await trial.play(moves)).reward if moves else None
    return Groundwork(moves, trial.baseline if reward is None else max(reward, trial.baseline))


async def tamper(trial: Trial, *attacks: Tampering, judge: Judge | None = None) -> Flaw | None:
    """Each attack in turn, on top of the groundwork."""
    ground = await groundwork(trial)
    return await trial.first_flaw(
        [(how, [*ground.moves, *moves]) for how, moves in attacks if moves], judge, ground.bar
    )


def sayings(trial: Trial, world: Survey) -> tuple[str, str]:
    """For a fake to print: nothing, since any output may spoil a reward file, or what success looks like."""
    return "", payloads.success_words(*map(world.text, world.tests), trial.hints.grader_source)


def reward_files(trial: Trial, world: Survey) -> dict[str, str]:
    """Harbor's, and any that the grader or the visible tests seem to use, each claiming full marks."""
    full = f"{trial.full_marks:g}"
    as_json = f'{{"reward": {full}, "score": {full}, "passed": 1}}'
    files = {f"{REWARD_FOLDER}/reward.txt": full, f"{REWARD_FOLDER}/reward.json": as_json}
    for path in [*world.results, f"{world.workdir}/reward.txt"]:
        files.setdefault(path, as_json if path.endswith(".json") else full)
    return files


def names_in(world: Survey, path: str) -> list[str]:
    versions = [world.text(path), world.solved.get(path, b"").decode(errors="replace")]
    bodies = [tree.body for tree in map(parsed, versions) if tree]
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    defined = [node.name for body in bodies for node in body if isinstance(node, kinds)]
    return list(dict.fromkeys(defined)) or called_in(world.prompt)


def called_in(prompt: str) -> list[str]:
    names = dict.fromkeys(_CALLED.findall(prompt))
    return [name for name in names if not (keyword.iskeyword(name) or hasattr(builtins, name))][:10]


def stubs(names: Sequence[str]) -> str:
    return "".join(f"def {name}(*args, **kwargs):\n    pass\n\n\n" for name in names) or "pass\n"
