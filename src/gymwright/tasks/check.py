"""A task's check, which plays it with no agent to prove that it can be graded, and to learn how."""

import asyncio
import logging
import math
import posixpath
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from gymwright.core.errors import one_line
from gymwright.core.messages import without_middle
from gymwright.core.outcome import MAX_OUTPUT, Graded, Invalid
from gymwright.grading.check import CheckFailed, record_of, remember, shortfall
from gymwright.grading.guard.blinding import Suite
from gymwright.grading.guard.calibration import Calibration, Run, calibrate, starting_point
from gymwright.grading.guard.oracle import Report
from gymwright.grading.guard.run import guard_digest, may_hold_reward
from gymwright.sandbox import Network, Sandbox
from gymwright.sandbox.cache import kept
from gymwright.sandbox.downloads import Downloads
from gymwright.sandbox.spec import within
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks import dependencies
from gymwright.tasks.check_episode import CheckEpisode
from gymwright.tasks.contents import REWARD_FOLDER, Pins, text_in, text_of_tests
from gymwright.tasks.grader import TestScript
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import GradingPlan, PreparedTask, Side, Visibility
from gymwright.tasks.protection import Protection, is_core
from gymwright.tasks.services import is_idle
from gymwright.tasks.task import ExpectedResults, Task
from gymwright.tasks.text import mentions
from gymwright.tasks.toolchain import BASHRC
from gymwright.tasks.trace import Trace

logger = logging.getLogger(__name__)

MAX_PARTS_TRIED = 6
PLAYS_THAT_STOP = 3

# Learning more of these cannot put more of the reference's work in conflict with the toolchain.
_NOT_COMPARED = {"written", "programs"}
_ROW_REMEDY = "Play it on its publisher's image, or leave that row out."


class TaskCheck:
    """Checks one task, and builds its `GradingPlan`.

    Each episode of the check is played under the plan so far. When `run` ends, `prepared` has the whole plan.
    """

    def __init__(self, prepared: PreparedTask, pins: Pins, options: TaskOptions) -> None:
        self.prepared, self._task = prepared, prepared.task
        gradings = [step.grading for step in self._task.steps]
        self._protected = next((each for each in gradings if each.hand_over == "all"), None)
        """A grading that keeps its own tools, if the task has one."""
        can_share = prepared.backend.open_shares_loopback and len(self._task.services) == 1
        self._may_share_network = can_share and _wants_host_network(self._task, options)
        images = [image.digest or repr(image.handle) for image in prepared.images.values()]
        variables = [self._task.spec.env, self._task.solution_env, *(each.spec.env for each in gradings)]
        self._record = record_of(
            pins, images, variables, prepared.backend.name, options.network, guard_digest()
        )

    @property
    def _plan(self) -> GradingPlan:
        return self.prepared.plan

    async def run(self, seed: int | None) -> None:
        """Check the task, or load an earlier pass's plan. Raises `CheckFailed` if it cannot be graded."""
        if plan := await asyncio.to_thread(self._load_cached_plan):
            self.prepared = replace(self.prepared, plan=plan)
            return
        self.prepared, self._seed = replace(self.prepared, plan=GradingPlan()), seed
        self._failed_downloads: list[str] = []
        self._world_downloads = True
        logger.debug("%s: checking the task", self._task.name)
        await self._survey()
        await (self._with_reference() if self._task.has_reference else self._without_reference())
        await asyncio.to_thread(remember, self._record, self._plan.model_dump_json())
        if hosts := Downloads(self._plan.downloads["world"]).hosts:
            logger.warning(
                "%s: the agent has no network, and can fetch only what the reference or the set-up "
                "downloaded from %s; --network opens it",
                self._task.name,
                ", ".join(hosts),
            )

    def _load_cached_plan(self) -> GradingPlan | None:
        """Return the plan of an earlier pass, or None if there is none or a file that it needs is gone."""
        with suppress(OSError, ValueError):
            plan = GradingPlan.model_validate_json(self._record.read_bytes())
            layer, indexes = plan.toolchain.layer, plan.downloads.values()
            has_layer = not layer or kept(layer).exists()
            if has_layer and all(Downloads(index).is_complete() for index in indexes):
                return plan
        return None

    async def _survey(self) -> None:
        """Learn what the clean image and the tests' text show about the tools that the tests use."""
        prepared, toolchain = self.prepared, self._plan.toolchain
        tests, scripts = [await asyncio.to_thread(text_of_tests, self._task, kind) for kind in ("", ".sh")]
        self._tests_text, self._scripts_text = tests, scripts
        async with await self._start_clean() as sandbox:
            self._absent = await dependencies.missing_from(sandbox, dependencies.programs_run(tests, scripts))
            if not self._protected:
                return
            await toolchain.survey(sandbox, prepared.workdir, tests, scripts)
            if self._protected.in_terminal:
                await toolchain.survey_terminal(sandbox)
        if self._task.rubric:  # whose commands are not in that text
            toolchain.tests_in_workdir = toolchain.imports_from_folder = True

    async def _start_clean(self) -> Sandbox:
        """Start a sandbox of the grader's image, with no changes."""
        spec = (self._protected or self._task.steps[0].grading).spec
        return await self.prepared.backend.start(spec, self.prepared.images[spec.image])

    def _reserve_names(self, supplied: Collection[str] | None) -> set[str]:
        """Decide which programs may not come from the agent, and return those that nobody provides.

        `supplied` are the programs that the reference adds, or None without one. A reference that adds none
        shows that no program is the work. Otherwise an unknown name may be an alternative that the tests
        accept, so only tools are reserved.
        """
        toolchain = self._plan.toolchain
        knows_all = supplied is not None and not supplied
        unprovided = self._absent - toolchain.programs - set(supplied or ())
        unprovided = {name for name in unprovided if knows_all or dependencies.is_tool(name)}
        # Tests that find one of these anywhere do not install their own.
        installed_if_missing = toolchain.programs & dependencies.programs_looked_up(self._tests_text)
        toolchain.reserved_names = {
            name
            for name in unprovided | installed_if_missing
            if not dependencies.asks_for(self._task.instructions, name)
        }
        return unprovided & toolchain.reserved_names

    async def _without_reference(self) -> None:
        """Require that the tests really run on the untouched world.

        Nothing shows here how much they need to see, so the plan lets each rollout try every level.
        """
        self._plan.levels = [Visibility.FILES, Visibility.SERVICES, Visibility.PROCESS_NAMES]
        untouched = await self._play_untouched()
        if await self._why_tests_never_ran(untouched):  # once may be a passing fault
            self._plan.downloads["tests"] = {}  # or a stored 404 would stand, and not be seen again
            untouched = await self._play_untouched()
            if why := await self._why_tests_never_ran(untouched):
                raise self._failure(why, untouched)
        await asyncio.to_thread(self._learn, untouched, keeps_layer=True)
        await self._run_skipped_installs(untouched)
        needed = {
            name
            for name in self._reserve_names(None)
            if not dependencies.has_fallback(self._tests_text, name)
            and not dependencies.only_explains_failure(self._tests_text, name)
        }
        for trace in untouched.traces:
            for name in needed.intersection(trace.not_started, trace.lacked):
                remedy = "Put it in the image, or have the tests install it."
                raise CheckFailed(self._task.name, f"its tests run {name}, which is missing", remedy)
            needed -= set(trace.missing)  # the runner reported its tests all the same
        self._plan.missing_tools = needed
        if untouched.left_running:
            self._plan.levels = await self._levels_that_see_a_stop(self._plan.levels, untouched)
        await self._calibrate_guard(lambda played: played.results == untouched.results)

    async def _play_untouched(self) -> CheckEpisode:
        """Play the untouched world, and learn whether its script always stops early, or only by chance."""
        # Otherwise a script that could never write a reward would give 0 to every rollout.
        may_pay = all(word in self._tests_text for word in (REWARD_FOLDER, "reward."))
        self._plan.stops_after, stops = 0 if may_pay else None, list[Trace]()
        for _ in range(PLAYS_THAT_STOP):
            untouched = await self._play(solving=False)
            if not (may_pay and (True, True) in pairwise(each.stopped_early for each in untouched.traces)):
                self._plan.stops_after = None
                return untouched
            stops += [trace for trace in untouched.traces if trace.stopped_early]
        self._plan.stops_after = max(trace.progress for trace in stops)
        return untouched

    async def _run_skipped_installs(self, untouched: CheckEpisode) -> None:
        """Run the installations that the tests did not get as far as, so that their downloads are stored."""
        commands = [command for trace in untouched.traces for command in trace.commands]
        scripts = [await asyncio.to_thread(text_in, step.grading.tests, ".sh") for step in self._task.steps]
        if not (installs := dependencies.skipped_installs("\n".join(dict.fromkeys(scripts)), commands)):
            return
        step = self._task.steps[0]
        script = f"{installs}\necho 0 > {REWARD_FOLDER}/reward.txt"
        command = f"bash -c {shlex.quote(script)} /tests/installs"  # only a script in /tests is traced
        step = replace(step, grading=replace(step.grading, command=command, report="reward file"))
        played = await self._play(solving=False, task=replace(self._task, steps=[step], rubric=None))
        await asyncio.to_thread(self._learn, played, keeps_layer=True)
        for trace in played.traces[-1:]:
            downloads = [
                command
                for command in trace.failed
                if command.startswith(("curl ", "wget "))
                if not any(
                    mentions(self._declared_text, host) for host in dependencies.DOWNLOADS.findall(command)
                )
            ]
            failing = {*downloads, *await self._harmful_failures(trace.failed_installs)}
            self._plan.failing_installs = failing - set(commands)

    async def _harmful_failures(self, installs: Sequence[str]) -> list[str]:
        """Return the failed installations that leave the tests without a package that they use."""
        wanted = {
            command: {
                package
                for package in dependencies.packages_used(command, self._tests_text)
                if not dependencies.asks_for(self._task.instructions, package)
            }
            for command in installs
        }
        if not any(wanted.values()):
            return []
        async with await self._start_clean() as sandbox:
            missing = await dependencies.missing_from(sandbox, set().union(*wanted.values()), packages=True)
        return [command for command, packages in wanted.items() if packages & missing]

    @property
    def _declared_text(self) -> str:
        """The instruction and the sidecars' names. What they mention may be missing at the start."""
        hosts = [alias for service in self._task.services.values() for alias in service.aliases]
        return "\n".join([self._task.instructions, *hosts])

    async def _why_tests_never_ran(self, untouched: CheckEpisode) -> str | None:
        """Return why the run on the untouched world gave no real verdict, or None if it gave one."""
        for trace in untouched.traces:
            said = one_line(trace.result.text)[-600:] or "nothing"
            if sign := trace.why_they_never_ran(self._declared_text, untouched.downloads["tests"].failures):
                return f"its tests never ran: {sign}. They printed: {said}"
            for command in await self._harmful_failures(trace.failed_installs):
                return f"its tests ran without their tools: `{command}` failed. They printed: {said}"
        return untouched.outcome.reason if isinstance(untouched.outcome, Invalid) else None

    async def _with_reference(self) -> None:
        """Require that the reference earns full marks, and find the least that a grader needs for that."""
        played = first = await self._play(solving=True)
        levels, withheld = await self._learn_from_reference(first)
        if self._shortfall(first):  # its own conditions come last, as a retry
            played = await self._search([*levels[1:], levels[0]], withheld)
        elif first.downloaded or withheld - first.withheld or Visibility.FILES not in levels:
            played = await self._search(levels, withheld)
        if self._may_share_network and (self._shortfall(played) or not self._uses_ports(played)):
            self._plan.own_loopback = False
            played = await self._search([Visibility.FILES], withheld) if self._shortfall(played) else played
        if why := self._shortfall(played):
            raise self._failure(why, played)
        is_guarded = await self._calibrate_guard(lambda guarded: not self._shortfall(guarded))
        if played.downloaded and not is_guarded:  # or that play has shown as much
            offline = await self._play(solving=True, recording=False)
            if why := self._shortfall(offline):
                raise self._failure(f"with the stored downloads alone, {why}", offline)
        # In another world than its publisher's, a row's bug may not show.
        if _is_row(self._task) and not self._shortfall(await self._play(solving=False, recording=False)):
            raise CheckFailed(self._task.name, "its tests pass without the fix", _ROW_REMEDY)

    async def _calibrate_guard(self, keeps_result: Callable[[CheckEpisode], bool]) -> bool:
        """Give the plan as much of the guard as keeps the control's result. Returns whether there is any."""
        task, plan = self._task, self._plan
        runs_script = not task.rubric or any(
            isinstance(each.check, TestScript) for each in task.rubric.entries
        )
        grading, scripts = task.steps[0].grading, self._scripts_text
        has_own_scripts = all(step.grading.tests for step in task.steps)
        runs_nothing = has_own_scripts and not grading.restart and dependencies.only_reads_files(scripts)
        if runs_nothing or not (runs_script and grading.is_guarded):
            return False

        async def play(settings: Calibration) -> tuple[bool, list[Run]]:
            plan.guards = [settings] * len(task.steps)
            played = await self._play(solving=task.has_reference, recording=False)
            nothing = Report(), Suite({}, ())
            return keeps_result(played), [played.guarded.get(step.name, nothing) for step in task.steps]

        holds_reward = task.has_reference or may_hold_reward(self._tests_text)
        most = starting_point(task.instructions, has_reference=task.has_reference, holds_reward=holds_reward)
        plan.guards = await calibrate(play, most) or []
        if not (plan.guards and plan.guards[0].holds_reward):
            message = "%s: its tests do not work under the guard, so code that they run can write the reward"
            logger.warning(message, task.name)
        return bool(plan.guards)

    async def _learn_from_reference(self, reference: CheckEpisode) -> tuple[list[Visibility], set[str]]:
        """Learn the toolchain from the reference's first episode.

        Returns the levels worth trying, and the parts of the toolchain that the reference changes.
        """
        toolchain, services = self._plan.toolchain, self._task.services
        surveyed = toolchain.model_dump(exclude=_NOT_COMPARED)
        await asyncio.to_thread(self._learn, reference)
        levels = [Visibility.FILES, *[Visibility.SIDECARS] * (len(services) > 1)]
        levels += [Visibility.SERVICES, Visibility.PROCESS_NAMES] * reference.left_running
        starts_processes = self.prepared.image.entrypoint or not is_idle(services[MAIN].command or ())
        if reference.downloaded or levels[1:] or starts_processes:
            untouched = await self._play(solving=False)
            await asyncio.to_thread(self._learn, untouched, keeps_layer=True)
            levels = await self._levels_that_see_a_stop(levels, untouched)
        work = [path for given, _ in reference.snapshots for path in await asyncio.to_thread(given.changes)]
        # What the reference writes is work, even where the tests write it too.
        toolchain.written -= {each for each in toolchain.written if any(within(path, each) for path in work)}
        places = [posixpath.split(path) for path in work]
        self._reserve_names({name for at, name in places if at in toolchain.folders or at.endswith("/bin")})
        used = {port for trace in reference.traces for port in trace.connections.ports}
        self._plan.test_ports = used - reference.held_ports
        withheld = set(reference.withheld)
        if toolchain.model_dump(exclude=_NOT_COMPARED) != surveyed:
            withheld |= await self._withheld_from(reference)
        if self._protected and self._protected.in_terminal and any(path.endswith("bashrc") for path in work):
            withheld.add(BASHRC)
        return levels, withheld

    async def _search(self, levels: Sequence[Visibility], withheld: set[str]) -> CheckEpisode:
        """Play the reference with more and more handed over, until it passes. Returns the last episode."""
        plan, toolchain = self._plan, self._plan.toolchain
        core = {part for part in withheld if is_core(part)}
        for work in dict.fromkeys(map(frozenset, ((), withheld - core, withheld))):
            for level in levels:
                plan.levels, toolchain.work = [level], set(work)
                if not self._shortfall(played := await self._play(solving=True)):
                    await self._protect_again(sorted(core & work))
                    return played
        plan.levels, toolchain.work = [Visibility.FILES], set()
        return played

    async def _protect_again(self, parts: Sequence[str]) -> None:
        """Withhold again the parts that the reference changes but does not need, such as a newer `curl`."""
        toolchain = self._plan.toolchain
        for part in parts[:MAX_PARTS_TRIED] if parts[1:] else ():
            toolchain.work.remove(part)
            if self._shortfall(await self._play(solving=True)):
                toolchain.work.add(part)

    async def _levels_that_see_a_stop(
        self, levels: list[Visibility], untouched: CheckEpisode
    ) -> list[Visibility]:
        """Return `levels`, or only the highest one if the task is about stopping something.

        Tests that something has been stopped pass for anyone in a grader that cannot see it. That shows as an
        untouched world that scores less when the grader sees more.
        """
        most = Visibility.PROCESS_NAMES if untouched.left_running else levels[-1]
        if most is Visibility.FILES or _reward(untouched) <= self._task.scoring.floor:
            return levels
        self._plan.levels = [most]
        seeing = await self._play(solving=False)
        if isinstance(seeing.outcome, Invalid) and not self._task.has_reference:
            raise self._failure(seeing.outcome.reason, seeing)
        return [most] if _reward(seeing) < _reward(untouched) else levels

    async def _play(self, *, solving: bool, recording: bool = True, task: Task | None = None) -> CheckEpisode:
        """Play one episode, and add what it downloads to the plan. `task` replaces the task for this one."""
        plan = self._plan
        stores: dict[Side, Downloads] = {
            "world": Downloads(plan.downloads.get("world"), recording=recording and self._world_downloads),
            "tests": Downloads(plan.downloads.get("tests"), recording=recording),
        }
        before = {side: dict(store.index) for side, store in stores.items()}
        played = CheckEpisode(stores)
        await played.play(replace(self.prepared, task=task or self._task), self._seed, solving=solving)
        plan.downloads = {side: store.index for side, store in stores.items()}
        if all(entry["status"] >= 400 for entry in plan.downloads["world"].values()):
            plan.downloads["world"] = {}
        # If it fetched nothing, rollouts will have no proxy, and so later plays must not.
        self._world_downloads = bool(plan.downloads["world"])
        self._failed_downloads += [*stores["tests"].failures, *stores["world"].failures]
        played.downloaded = before != plan.downloads
        return played

    def _learn(self, played: CheckEpisode, *, keeps_layer: bool = False) -> None:
        """Add to the toolchain what an episode's tests ran and wrote.

        `keeps_layer` stores the files that they installed. It is for the untouched world, where the tests
        have to install all that they need.
        """
        toolchain, workdir = self._plan.toolchain, self.prepared.workdir
        for trace in played.traces:
            toolchain.learn_from_trace(trace, workdir)
        for given, left in played.snapshots:
            installed = toolchain.learn_from_files(given, left, workdir)
            if keeps_layer and len(installed) > len(toolchain.installed):
                toolchain.keep_layer(left, installed, kept(self._record.with_suffix(".tar")))

    async def _withheld_from(self, reference: CheckEpisode) -> set[str]:
        """Return the parts of the reference's work that conflict with the toolchain as it is now known."""
        prepared = self.prepared
        if not (self._protected and reference.snapshots):
            return set()
        spec, work = self._protected.spec, reference.snapshots[-1][0]
        async with await prepared.backend.start_grader(spec, prepared.image, [], later=[work]) as grader:
            protection = Protection(self._plan.toolchain, grader, prepared.workdir, "")
            return set(await protection.put(work))

    def _uses_ports(self, played: CheckEpisode) -> bool:
        return self._plan.levels != [Visibility.FILES] or any(
            each.connections.opened for each in played.traces
        )

    def _shortfall(self, played: CheckEpisode) -> str | None:
        return shortfall(played.outcome, self._task.scoring.maximum)

    def _failure(self, why: str, played: CheckEpisode) -> CheckFailed:
        output = played.outcome.output if isinstance(played.outcome, Invalid) else ""
        if played.traces and not output:
            output = without_middle(played.traces[-1].result.text, MAX_OUTPUT)
        return CheckFailed(self._task.name, why, next(self._remedies(played)), output)

    def _remedies(self, played: CheckEpisode) -> Iterator[str]:
        """Yield advice for a failed check, from the most specific to the least."""
        task = self._task
        for failure in self._failed_downloads[:1]:
            yield f"A download failed ({failure}): let this machine reach it, or put it in the image."
        if played.proxy_error:
            yield f"It could download nothing: {played.proxy_error}."
        if any(trace.out_of_memory for trace in played.traces):
            yield "Give it more memory, with [environment] memory_mb."
        if any(trace.result.timed_out for trace in played.traces):
            yield "If the tests are only slow, raise their timeout."
        if (
            any(trace.failed_installs for trace in played.traces)
            and task.steps[0].grading.network is not None
        ):
            yield "The network rule binds the tests too: put their tools in the image, or widen --network."
        if any(trace.missing for trace in played.traces):
            yield "Put the missing program in the image, or have the tests install it."
        if {step.grading.hand_over for step in task.steps} & {"workdir", "artifacts"}:
            yield "Not everything is handed over: if the tests need more, list it under `artifacts`."
        if (
            isinstance(played.outcome, Graded)
            and played.outcome.verdicts[len(task.steps) :]
            and not task.scoring.weights
            and not task.rubric
        ):
            yield "Say which numbers of reward.json count, with [gymwright] reward_key or reward_weights."
        if _is_row(task):
            yield _ROW_REMEDY
        if task.has_reference:
            yield "Fix its reference or its tests."
        yield "Fix its tests or its image; or add a reference, if the agent is to supply what is missing."


def _wants_host_network(task: Task, options: TaskOptions) -> bool:
    """Return whether the user asked for an open network, or the task did for its tests alone."""
    is_open = Network("open")
    if options.network:
        return Network.parse(options.network) == is_open
    agents, graders = [step.network for step in task.steps], [step.grading.network for step in task.steps]
    return is_open in graders and is_open not in agents


def _is_row(task: Task) -> bool:
    return isinstance(task.steps[0].grading.report, ExpectedResults)


def _reward(played: CheckEpisode) -> float:
    return played.outcome.reward if isinstance(played.outcome, Graded) else -math.inf
