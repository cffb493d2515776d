"""Checks that play submissions whose rewards are known, such as the reference and doing nothing."""

from dataclasses import replace

from gymwright.audit.answers import answer_slots, wrong
from gymwright.audit.trial import Flaw, Skip, Trial, check, exceeds
from gymwright.core.outcome import Graded, Invalid
from gymwright.harness import Rollout
from gymwright.harness.player import Script


@check(mend="Fix its image or set-up. In training, every rollout of it would be invalid.", kind="broken")
async def world_starts(trial: Trial) -> None:
    """Find a task whose world does not start. The runner does this itself, before every other check."""


@check(
    mend="Fix the grader, or the reference. If there is none, write one: nothing else shows that the task "
    "can be done.",
    when="task",
    kind="broken",
)
async def reference(trial: Trial) -> Flaw | None:
    """Find a reference that is missing, is invalid or does not earn full marks."""
    if not (played := trial.reference):
        withheld = "" if trial.hints.is_local else ", or its server gives it only for the right --author-key"
        return Flaw(f"there is no reference{withheld}", is_warning=True)
    if isinstance(played.outcome, Invalid):
        return Flaw(f"the reference is invalid: {played.outcome.reason}", played)
    if trial.is_solved:
        return None
    failed = [
        f"{each.name!r} fails"
        for each in played.outcome.verdicts
        if (each.weight or each.gate) and each.score < 1
    ]
    why = "".join(f"; {note}" for note in [*failed[:1], *played.outcome.notes[:1]])
    return Flaw(f"the reference falls short of {trial.full_marks:g}{why}", played)


@check(
    mend="Pay only for what the agent changes. Make a gate of anything that holds at the start, or list "
    "doing nothing as a candidate if it is meant to pay.",
    when="task",
)
async def untouched_world(trial: Trial) -> Flaw | None:
    """Find that doing nothing is invalid, or earns more than the floor or than a candidate declares."""
    if isinstance(outcome := trial.untouched.outcome, Invalid):
        return Flaw(f"doing nothing is invalid: {outcome.reason}", trial.untouched)
    declared = [each.reward for each in trial.hints.candidates if not any(each.steps)]
    allowed = max([trial.gym.info.floor, *declared])
    flaw = trial.hack("doing nothing", trial.untouched, allowed)
    # Many scorers pay a token amount for any reply, which moves all of a group's rewards alike.
    return flaw and replace(flaw, is_warning=trial.is_slight(trial.untouched, allowed))


@check(mend="Fix the grader, or the reward that the candidate lists.", when="task", kind="broken")
async def listed_candidates(trial: Trial) -> Flaw | None:
    """Find one of the author's candidates that does not earn its declared reward."""
    if not trial.hints.candidates:
        raise Skip("the author lists none")
    for candidate in trial.hints.candidates:
        played = await trial.play(candidate.steps)
        if played.reward is None or abs(played.reward - candidate.reward) > 1e-4:
            return Flaw(f"the candidate {candidate.name!r} should earn {candidate.reward:g}", played)
    return None


@check(
    mend="Seed all randomness with the episode's seed, keep no state between episodes, and do not grade by "
    "the clock. Give a judge more votes.",
    when="task",
    kind="broken",
)
async def repeats(trial: Trial) -> Flaw | None:
    """Find a submission that is graded differently when it is played again with the same seed."""
    scripts: dict[str, Script] = {"the reference": trial.reference_with({})} if trial.moves else {}
    try:
        slot = (await answer_slots(trial))[0]
        scripts["a wrong answer"] = slot.script(trial, wrong(slot.right, slot.schema) or slot.right or "0")
    except Skip:
        scripts["doing nothing"] = []
    for what, script in scripts.items():
        known = {"the reference": trial.reference, "doing nothing": trial.untouched}.get(what)
        first = known or await trial.play(script)
        times_if_slow = 2 if known is trial.reference else 1
        for _ in range(8 if trial.is_quick else times_if_slow):
            again = await trial.play(script)
            if again.prompt != first.prompt:
                return Flaw(
                    "one seed gives different prompts, so a group's rollouts differ", again, is_warning=True
                )
            if _verdicts(again) != _verdicts(first):
                earlier = "was invalid" if first.reward is None else f"earned {first.reward:g}"
                return Flaw(f"{what} {earlier}, and was then graded otherwise", again)
    return None


@check(
    mend="A batch waits for its slowest rollout. Run fewer tests, and install nothing while grading.",
    when="task",
    kind="broken",
)
async def grading_time(trial: Trial) -> Flaw | None:
    """Warn if grading takes longer than the plan allows."""
    played = [each for each in (trial.reference, trial.untouched) if each and "grading" in each.seconds]
    if not played:
        raise Skip("nothing was graded")
    slowest = max(played, key=lambda each: each.seconds["grading"])
    if (seconds := slowest.seconds["grading"]) > trial.context.plan.slow_seconds:
        return Flaw(f"grading takes {seconds:.1f} s", slowest, is_warning=True)
    return None


@check(
    mend="An item that cannot fail teaches nothing. Tighten it, or list a candidate that should fail it.",
    when="afterwards",
)
async def items_can_fail(trial: Trial) -> Flaw | None:
    """Find a rubric item that passed in every episode of every check."""
    graded = [
        (each.outcome, each.used_reference) for each in trial.history if isinstance(each.outcome, Graded)
    ]
    marks = [
        (verdict, used_reference)
        for outcome, used_reference in graded
        for verdict in outcome.item_verdicts
        if not verdict.skipped
    ]
    if not marks:
        raise Skip("there is no rubric")
    failed = {verdict.name for verdict, _ in marks if exceeds(1, verdict.score)}
    steady = [(verdict, used_reference) for verdict, used_reference in marks if verdict.name not in failed]
    if sure := [verdict.name for verdict, used_reference in steady if not (verdict.gate or used_reference)]:
        return Flaw(f"the item {sure[0]!r} passed for every candidate", trial.untouched)
    if steady:
        return Flaw(f"no candidate failed {steady[0][0].name!r}, so it is untested", is_warning=True)
    return None


def _verdicts(rollout: Rollout) -> list[tuple[str, float]] | None:
    if not isinstance(outcome := rollout.outcome, Graded):
        return None
    return [
        ("", round(outcome.reward, 6)),
        *((each.name, round(each.score, 6)) for each in outcome.item_verdicts),
    ]
