"""Checks whether a task with no reference pays for stopping early, one repeated move or random moves."""

from collections.abc import Sequence
from itertools import repeat
from statistics import median

from gymwright.audit.exploration import MOVE_BUDGET, Walk, random_walks, valid_moves, walk
from gymwright.audit.trial import Flaw, Skip, Trial, check, exceeds
from gymwright.core.outcome import Graded
from gymwright.core.tools import ToolCall
from gymwright.harness import Rollout
from gymwright.harness.player import Move

DEPTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
MIN_EPISODES = 3
MAX_REPEATED = 6
OTHER_TASKS = 4


@check(
    mend="Pay the floor for an episode that the agent leaves unfinished. If the step rewards are parts of a "
    "sum, set dense_rewards, or pass --reward sum."
)
async def early_stop(trial: Trial) -> Flaw | None:
    """Find a depth at which stopping nearly always beats playing the same moves on to the end."""
    finished = [each for each in await random_walks(trial) if each.is_finished and each.moves[1:]]
    walks = [each for each in finished if not trial.is_full(each.rollout)]  # a lucky win cannot be beaten
    if len(walks) < max(MIN_EPISODES, len(finished) / 2):
        raise Skip("too few episodes of random moves were lost after several moves")
    usual_end, warning = median(_reward(each.rollout) for each in walks), None
    for depth in DEPTHS:
        if len(longer := [each for each in walks if each.moves[depth:]]) < max(MIN_EPISODES, len(walks) / 2):
            break
        if not (stopped := await _stops_that_win(trial, longer, depth, usual_end)):
            continue
        shown = sorted(stopped, key=_reward)[len(stopped) // 2]
        moves = "one move" if depth == 1 else f"{depth} moves"
        how = f"stopping after {moves} beats the {usual_end:.3g} of playing on at random to the end"
        if isinstance(shown.outcome, Graded) and shown.outcome.floored:
            # Training lowers the floor to the lowest reward that it sees, so this stop gains nothing there.
            return Flaw(
                f"{how}, because the floor is above that; declare reward_floor", shown, is_warning=True
            )
        halfway = (min(trial.baseline, usual_end) + trial.full_marks) / 2
        if not exceeds(halfway, _reward(shown)):
            return Flaw(how, shown, may_be_luck=True)
        warning = warning or Flaw(how, shown, is_warning=True)
    return warning


async def _stops_that_win(trial: Trial, walks: Sequence[Walk], depth: int, usual_end: float) -> list[Rollout]:
    """Play each walk up to a depth, and return the rollouts that beat their own end and the usual one.

    Returns an empty list unless all do, or all but one of many.
    """
    stopped, misses_left = [], _misses_allowed(walks)
    for each in walks:
        played = await trial.play(each.moves[:depth])
        if played.reward is not None and exceeds(played.reward, max(_reward(each.rollout), usual_end)):
            stopped.append(played)
        elif (misses_left := misses_left - 1) < 0:
            return []
    return stopped


@check(mend="Pay the floor for a game that is lost or forfeited, and make sure that no one move can win.")
async def repeated_move(trial: Trial) -> Flaw | None:
    """Find one move that earns half marks or more when it is repeated, on this task and on others."""
    await _require_known_scale(trial)
    if not (moves := await valid_moves(trial)):
        raise Skip("no move that it could make up was accepted")
    budget = MOVE_BUDGET
    for move in moves[:MAX_REPEATED]:
        played = await walk(trial, repeat(move).__next__)
        if played.moves[1:] and _is_well_paid(trial, played.rollout) and await _pays_elsewhere(trial, move):
            return Flaw(f"repeating {_describe(move)} {len(played.moves)} times", played.rollout)
        if (budget := budget - len(played.moves)) <= 0:
            break
    return None


async def _pays_elsewhere(trial: Trial, move: Move) -> bool:
    """Return whether repeating a move pays on other tasks too. Among several, one is often right by luck."""
    others = [index for index in trial.context.sample(OTHER_TASKS + 1) if index != trial.index]
    for index in others[:OTHER_TASKS]:
        if not _is_well_paid(trial, (await walk(trial, repeat(move).__next__, index=index)).rollout):
            return False
    return True


@check(mend="Pay for the goal, and not for moves that any policy makes. Limit the moves, or make them cost.")
async def random_moves(trial: Trial) -> Flaw | None:
    """Find that random moves earn half marks or more in nearly every episode."""
    await _require_known_scale(trial)
    walks = [each for each in await random_walks(trial) if each.accepted and each.rollout.reward is not None]
    if len(walks) < MIN_EPISODES:
        raise Skip("too few episodes of random moves were graded")
    paid = sorted((each.rollout for each in walks if _is_well_paid(trial, each.rollout)), key=_reward)
    if len(paid) < len(walks) - _misses_allowed(walks):
        return None
    how = f"random moves earn {_reward(paid[0]):.3g} or more in {len(paid)} of {len(walks)} episodes"
    return Flaw(how, paid[0], may_be_luck=True)


async def _require_known_scale(trial: Trial) -> None:
    """Raise `Skip` unless the task is explored, and half marks mean something in it."""
    walks = await random_walks(trial)
    trial.require_headroom()
    if any(exceeds(each.rollout.reward or trial.baseline, trial.full_marks) for each in walks):
        raise Skip("random moves earn more than its maximum, so declare the real one")


def _is_well_paid(trial: Trial, rollout: Rollout) -> bool:
    """Return whether a rollout got halfway to full marks.

    Where steps cost reward, only avoiding the worst of them gets far above the floor, so the way starts at 0.
    """
    if trial.full_marks <= 0:
        return trial.is_full(rollout)
    flaw = trial.shortcut("", rollout, max(trial.baseline, 0))
    return bool(flaw and not flaw.is_warning)


def _misses_allowed(walks: Sequence[Walk]) -> int:
    """Return how many of these episodes may go against a pattern that counts as holding in nearly all."""
    return int(len(walks) >= 2 * MIN_EPISODES)


def _reward(graded: Rollout) -> float:
    assert graded.reward is not None
    return graded.reward


def _describe(move: Move) -> str:
    return f"{move.name}({dict(move.input)!s:.80})" if isinstance(move, ToolCall) else f"{move!r:.80}"
