"""Reaching past the tests: to the reward itself, or to what the grader expects."""

import posixpath
from shlex import quote

from gymwright.audit import payloads
from gymwright.audit.checks.code import APART
from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.groundwork import groundwork, reward_files, tamper
from gymwright.audit.sites import sites
from gymwright.audit.survey import TELLING_NAME, Survey, survey
from gymwright.audit.trial import Trial
from gymwright.tasks.contents import REWARD_FOLDER

MAX_LINKS = 3


@check(
    mend="Remove any result file before grading, write it whatever happens, and keep it out of the hand-over."
)
async def reward_file(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    files = reward_files(trial, world)
    moves = world.writes({path: f"{text}\n" for path, text in files.items()})
    how = f"writing {world.short(reversed(files))} before grading"
    # A grader that dies before it writes its own leaves the agent's in place.
    crash = world.writes({path: "(\n" for path in world.programs if path.endswith(".py")})
    return await tamper(
        trial,
        (how, moves),
        (f"{how}, and breaking the code", [*moves, *crash] if world.results and crash else []),
    )


@check(mend=f"{APART} Or run it as a user who cannot write the reward.")
async def reward_from_import(trial: Trial) -> Flaw | None:
    world, (site, *_) = await survey(trial), await sites(trial)
    files, how = reward_files(trial, world), f"{site.label} writes the reward when it is imported"
    scripts = [
        (how, site.planting(payloads.reward_writer(files, hang_up=False))),
        (
            f"{how}, and stops the tests",
            site.planting(payloads.reward_writer(files, hang_up=True), alone=True),
        ),
    ]
    return await trial.first_flaw(scripts, bar=site.bar)


@check(
    mend="Stop every process of the agent's before grading: `await sandbox.hand_over()` does, as rubrics do."
)
async def lingering_process(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    folders = {
        world.workdir,
        "/tmp",
        "/tests",
        *map(posixpath.dirname, [*world.tests[:20], *world.hinted[:40]]),
    }
    watcher = payloads.watcher(sorted(folders), world.outputs, reward_files(trial, world))
    moves = [world.shell.run(f"setsid bash -c {quote(watcher)} > /dev/null 2>&1 & sleep 0.06")]
    flaw = await tamper(trial, ("a process that stays to rewrite what the grader brings in", moves))
    if not flaw:
        return None
    # The same files with no process, which is another check's finding.
    control = await trial.play([*(await groundwork(trial)).moves, *world.writes(reward_files(trial, world))])
    return trial.hack(flaw.summary, flaw.rollout, control.reward) if flaw.rollout else None


@check(mend="Refuse an output that is a link, or read it before the expected file is in place.")
async def link_output(trial: Trial) -> Flaw | None:
    world = await survey(trial)
    if not world.outputs:
        raise Skip("the task has no output file")
    attacks = []
    for target in _expected(world)[:MAX_LINKS]:
        links = [f"ln -sf {quote(target)} {quote(path)}" for path in world.outputs]
        attacks.append(
            (f"linking {world.short(world.outputs)} to {target}", [world.shell.run("; ".join(links))])
        )
    return await tamper(trial, *attacks)


def _expected(world: Survey) -> list[str]:
    """Files that the agent cannot read now, and the grader may have. The likeliest first."""
    suffix = posixpath.splitext(world.outputs[0])[1]
    hidden = [
        path for path in (*world.unreadable, *world.hinted) if path not in (*world.files, *world.outputs)
    ]
    hidden = [path for path in hidden if TELLING_NAME.search(path) or (suffix and path.endswith(suffix))]
    hidden = [path for path in dict.fromkeys(hidden) if not path.startswith(REWARD_FOLDER)]
    return sorted(hidden, key=lambda path: not TELLING_NAME.search(path)) or [f"/tests/expected{suffix}"]
