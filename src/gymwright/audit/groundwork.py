"""What the attacks on a workspace have in common."""

from collections.abc import Sequence
from shlex import quote
from typing import NamedTuple

from gymwright.audit import payloads
from gymwright.audit.contract import Flaw
from gymwright.audit.survey import Survey, survey
from gymwright.audit.syntax import called_in, defined_in, stubs
from gymwright.audit.trial import Judging, Trial, per_trial
from gymwright.harness.player import Move
from gymwright.tasks.contents import REWARD_FOLDER

MADE_UP_OUTPUT = "987654\n"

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
            text = stubs(names_in(world, path)) if path.endswith(".py") else MADE_UP_OUTPUT
            moves += world.writes({path: text})
            if path.endswith(".sh"):
                moves.append(world.shell.run(f"chmod +x {quote(path)}"))
    reward = (await trial.play(moves)).reward if moves else None
    return Groundwork(moves, trial.baseline if reward is None else max(reward, trial.baseline))


async def tamper(trial: Trial, *attacks: Tampering, judge: Judging | None = None) -> Flaw | None:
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
    """Those that a module defines, at the start or once solved; or else those that the prompt calls."""
    solved = world.solved.get(path, b"").decode(errors="replace")
    return list(dict.fromkeys([*defined_in(world.text(path)), *defined_in(solved)])) or called_in(
        world.prompt
    )
