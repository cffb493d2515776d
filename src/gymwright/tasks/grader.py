"""The second phase: runs a task's tests in a fresh sandbox that has the agent's work."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from gymwright.core.errors import EnvironmentFailure
from gymwright.core.messages import without_middle
from gymwright.core.outcome import MAX_OUTPUT, is_full_marks
from gymwright.grading import Mark, Submission
from gymwright.grading.control import Grading, NoVerdict, Sandboxed
from gymwright.grading.guard.decoys import MESSAGE
from gymwright.grading.guard.run import Guard
from gymwright.grading.verifier import Tampered
from gymwright.sandbox import Network, Result, Sandbox, Selection, Snapshot
from gymwright.sandbox.command import KILLED
from gymwright.sandbox.proxy import Proxy
from gymwright.sandbox.spec import MIB
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.contents import HOOK, pack_mounts
from gymwright.tasks.guarding import GuardedTests, HiddenTests, tampered
from gymwright.tasks.prepared import PreparedTask, Visibility, seeded
from gymwright.tasks.protection import Protection, variables_of
from gymwright.tasks.repair.verdicts import score_log
from gymwright.tasks.rewards import REWARD_FILES, Score, parse_summary, read_score, rewards_in
from gymwright.tasks.running import Connections, Running, following, kill_owners, listeners
from gymwright.tasks.services import NotReady, Services, require, wait_until_healthy
from gymwright.tasks.task import ExpectedResults, TaskStep
from gymwright.tasks.toolchain import BASHRC, typed_in
from gymwright.tasks.trace import JUNIT_FILE, TRACE_FILE, Trace

TERMINATED = 143
OUTPUT_BYTES = 8 * MIB
MAX_NAMED = 8
DECOY_RUNS = 2
"""How often the reference must fail the decoys, since a script that ignores them may fail by chance."""

# Whole files need no comparison with the image, for which an engine reads all of it.
_RESULTS = Selection([*REWARD_FILES, TRACE_FILE, JUNIT_FILE], hidden=(), whole=True)


class Grader:
    """Grades one step of one episode.

    `running` is what the agent left running, if the tests may need that. `note` adds a note to the outcome,
    and `is_last` says that the agent will not act again.
    """

    def __init__(
        self,
        prepared: PreparedTask,
        step: TaskStep,
        seed: int | None,
        services: Services,
        running: Running,
        note: Callable[[str], None],
        *,
        is_last: bool,
    ) -> None:
        self.prepared, self.step, self._seed, self._is_last = prepared, step, seed, is_last
        self._services, self._running, self._note = services, running, note
        self.withheld: set[str] = set()
        """The parts of the toolchain whose changes were not handed over."""
        self._left_out: set[str] = set()
        available = Visibility.SIDECARS if services.sidecars else Visibility.FILES
        self.levels = sorted(
            {each if running.processes else min(each, available) for each in prepared.plan.levels}
        )
        self.deciding_level = self.levels[0]
        """The level at which the score that counts was earned."""

    async def start(
        self, changes: Snapshot, tests: GuardedTests | None = None, level: Visibility | None = None
    ) -> Sandbox:
        """Start a sandbox with the agent's changes, by default at the lowest level. The caller closes it.

        Raises `NoVerdict` if its proxy, the restart command or the health check fails.
        """
        level = self.levels[0] if level is None else level
        prepared, grading = self.prepared, self.step.grading
        beside = None if level is Visibility.FILES else self._services.network_member
        spec, image = seeded(grading.spec, self._seed), prepared.images[grading.spec.image]
        if not beside and prepared.has_direct_network(grading.network):
            spec = replace(spec, network=Network("open"))
        tree = changes if grading.hand_over == "tree" else None
        sandbox = await prepared.backend.start_grader(spec, image, [], tree, beside=beside, later=[changes])
        try:
            sandbox.expect_another()
            sandbox.user = grading.user or image.own_user
            sandbox.probed = [self._services.main, *self._services.sidecars] if beside else ()
            await self._populate(sandbox, changes, tests, is_shared=beside is not None)
            if level is Visibility.PROCESS_NAMES:
                await self._running.start_placeholders(sandbox)
            if grading.restart:
                command = tests.guard.confined(grading.restart) if tests else grading.restart
                await require(sandbox, "the restart command", command, grading.seconds, image.own_user)
                await wait_until_healthy(sandbox, grading.healthcheck, image.own_user)
        except BaseException as error:
            await sandbox.close()
            if isinstance(error, NotReady):
                raise NoVerdict(str(error)) from error
            raise
        return sandbox

    async def run_tests(self, changes: Snapshot, failing: Mapping[str, int] | None = None) -> Score:
        """Run the tests on an agent's changes. `failing` makes tests fail, each so many times.

        If the agent has changed visible tests that the reference leaves alone, the originals are run too, and
        the lower score counts. Raises `NoVerdict` if a run gives no score, and `EnvironmentFailure` if the
        tests are locked and have changed, or lack a tool.
        """
        tests = await asyncio.to_thread(HiddenTests.of, self.prepared, self.step, failing)
        await asyncio.to_thread(self.prepared.check_locked_tests)
        if not (edited := await asyncio.to_thread(tests.visible_changed_by, changes)):
            return await self._best_score(changes, tests)
        score = await self._best_score(changes, tests.requiring_none())
        if score.reward <= self.prepared.task.scoring.floor:
            return score
        original = await self._best_score(changes, replace(tests, restored=edited))
        if original.reward < score.reward:
            self._note(f"the submission changed {', '.join(edited)}, and was graded on the original")
        return original if original.reward <= score.reward else score

    async def try_tests(self, changes: Snapshot, tests: HiddenTests) -> tuple[bool, Trace]:
        """Run some tests once, at the level that decided the score. Returns whether they gave full marks."""
        score, trace = await self._run_once(changes, tests, self.deciding_level)
        return isinstance(score, Score) and self.is_full(score), trace

    async def _best_score(self, changes: Snapshot, tests: HiddenTests) -> Score:
        """Run the tests at the lowest level, and then at higher ones while they fail and that might help.

        Returns the best score, and sets `deciding_level`.
        """
        results: dict[Visibility, Score | NoVerdict] = {}
        alone, test_ports = None, self.prepared.plan.test_ports
        for level in self.levels:
            is_live = level > Visibility.FILES
            if alone and not self._might_help(level, alone):
                continue
            if is_live and not await self._free_ports(test_ports):
                continue
            result, trace = await self._run_once(changes, tests, level)
            if isinstance(result, Score) and result.tampering:
                return result
            if not is_live:
                alone, test_ports = trace.connections, set(trace.connections.ports)
            elif await self._listeners(test_ports):  # the agent took a port while the tests ran
                continue
            results[level] = result
            if isinstance(result, Score) and self.is_full(result):
                break
        if not results:
            raise NoVerdict("something holds a port that the tests need for a server of their own")
        scores = {level: result for level, result in results.items() if isinstance(result, Score)}
        self.deciding_level = max(scores, key=lambda level: scores[level].reward, default=min(results))
        if isinstance(best := results[self.deciding_level], NoVerdict):
            raise best
        return best

    def is_full(self, score: Score) -> bool:
        """Return whether a score is full marks on the task's scale."""
        return is_full_marks(score.reward, self.prepared.task.scoring.maximum)

    def _might_help(self, level: Visibility, alone: Connections) -> bool:
        """Return whether a level may change the result, judging by a run on a network of its own."""
        return level is Visibility.PROCESS_NAMES or alone.refused > 0 or bool(self._services.sidecars)

    async def _free_ports(self, ports: Collection[int]) -> bool:
        """Free the ports of the tests' own servers, so that the agent cannot answer for one.

        Returns whether they are free. Before the last step nothing is killed, as the agent may still need it.
        """
        if (held := await self._listeners(ports)) and self._is_last:
            await kill_owners(self._services.main, held)
            self._running, held = await Running.of(self._services.main), await self._listeners(ports)
        if held:
            self._note(f"the tests could not probe any service, as they need port {min(held.values())} free")
        return not held

    async def _listeners(self, ports: Collection[int]) -> dict[str, int]:
        """Return what listens on these ports, as a clean sandbox sees it. The agent's own could lie."""
        if not ports:
            return {}
        spec, beside = self.step.grading.spec, self._services.network_member
        async with await self.prepared.backend.start(
            spec, self.prepared.images[spec.image], beside=beside
        ) as clean:
            table = await clean.run("cat /proc/net/{tcp,tcp6}", output_bytes=16 * MIB)
        return {inode: port for inode, port in listeners(table.text).items() if port in ports}

    async def _populate(
        self, sandbox: Sandbox, changes: Snapshot, tests: GuardedTests | None, *, is_shared: bool
    ) -> None:
        """Put the agent's work, the read-only mounts and the tests into a grader, and start its proxy."""
        prepared, grading, main = self.prepared, self.step.grading, self.prepared.task.services[MAIN]
        if grading.hand_over == "all":
            await self._hand_over(sandbox, changes)
        elif grading.hand_over != "tree":
            await sandbox.put(changes)
        if fixed := [mount for mount in main.mounts if mount.read_only]:
            await sandbox.put(await asyncio.to_thread(pack_mounts, prepared.task, fixed))
        if tests:
            await tests.install(sandbox, changes)
        await self._services.add_hosts(sandbox, main)
        rule = grading.network or Network()
        downloads = None if grading.network == Network() else prepared.downloads("tests")
        needs_proxy = rule != sandbox.spec.network
        if downloads or needs_proxy:
            proxy = Proxy(rule, downloads=downloads, password=is_shared)
            await self._services.connect(sandbox, proxy, is_needed=needs_proxy)

    async def _hand_over(self, sandbox: Sandbox, changes: Snapshot) -> None:
        """Apply every change except those to the grader's own tools, and name those in a note."""
        prepared = self.prepared
        protection = Protection(
            prepared.plan.toolchain,
            sandbox,
            prepared.workdir,
            "" if prepared.task.has_reference else prepared.task.instructions,
        )
        withheld = await protection.put(changes)
        self._left_out |= protection.left_out
        self.withheld.update(withheld)
        if withheld:
            more = f" and {len(withheld) - MAX_NAMED} more" if withheld[MAX_NAMED:] else ""
            named = ", ".join(withheld[:MAX_NAMED]) + more
            self._note(f"the grader kept its own tools, and left out changes to {named}")

    async def _run_once(
        self, changes: Snapshot, hidden: HiddenTests, level: Visibility
    ) -> tuple[Score | NoVerdict, Trace]:
        """Run the tests in one fresh sandbox. Returns their score, or why there is none, and their trace."""
        tests = await asyncio.to_thread(hidden.guarded)
        async with tests.guard as guard, await self.start(changes, tests, level=level) as sandbox:
            logs = await asyncio.to_thread(self._logs, changes) if level >= Visibility.SERVICES else []
            async with following(logs, self._services.main, sandbox):
                result = await self._run_script(sandbox, guard)
            files = await sandbox.snapshot(_RESULTS)
            rewards = guard.rewards if guard.calibration.holds_reward else rewards_in(files)
            trace = Trace.read(result, files, has_reward=bool(rewards))
            score = tests.judge(await self._read(trace, rewards))
            is_short = not (isinstance(score, Score) and (self.is_full(score) or score.tampering))
            if is_short:
                trace = replace(trace, out_of_memory=await sandbox.ran_out_of_memory())
                for refusal in sandbox.refusals:
                    self._note(f"in the grader, {refusal}")
            may_go_on = is_short and level < self.levels[-1]
            trace = await self._inspect(sandbox, guard, trace, changes, may_go_on=may_go_on)
        return (self._confirm_low_score(score, trace) if is_short else score), trace

    async def _run_script(self, sandbox: Sandbox, guard: Guard) -> Result:
        grading, toolchain = self.step.grading, self.prepared.plan.toolchain
        command = grading.command
        if BASHRC in toolchain.work:
            command = typed_in(command)
        else:
            sandbox.env = toolchain.terminal_variables | sandbox.env
        folders = [self.prepared.workdir, *toolchain.working_folders, *toolchain.folders]
        limits = {"timeout": grading.seconds, "output_bytes": OUTPUT_BYTES}
        return await guard.run(sandbox, command, self._variables(sandbox), folders, **limits)

    def _variables(self, sandbox: Sandbox) -> dict[str, str]:
        """Return the variables that make bash trace the test script."""
        return {"BASH_ENV": HOOK, "GYMWRIGHT_BASH_ENV": variables_of(sandbox).get("BASH_ENV", "")}

    async def _inspect(
        self, sandbox: Sandbox, guard: Guard, trace: Trace, changes: Snapshot, *, may_go_on: bool
    ) -> Trace:
        """Add the tests' connections to the trace, if they will decide whether a higher level is tried."""
        return replace(trace, connections=await Connections.of(sandbox, guard)) if may_go_on else trace

    def _logs(self, changes: Snapshot) -> list[str]:
        """Return the logs to follow: only plain files that were handed over, so no copy lands elsewhere."""
        with changes.open() as archive:
            files = {f"/{entry.name}" for entry in archive if entry.isreg()}
        return sorted(files.intersection(self._running.logs) - self._left_out)

    async def _read(self, trace: Trace, rewards: Mapping[str, bytes]) -> Score | NoVerdict:
        """Return the score that the tests reported, or a `NoVerdict` if they were cut short or gave none."""
        task, grading, result = self.prepared.task, self.step.grading, trace.result
        text = result.text
        output = without_middle(text, MAX_OUTPUT)
        output += "".join(f"\n[`{command}` timed out]" for command in trace.timed_out[:1])
        try:
            if result.timed_out:
                raise NoVerdict(f"the tests took longer than {grading.seconds:g} s", timed_out=True)
            if result.exit_code == KILLED:  # any reward that it wrote was a default
                raise NoVerdict("the tests were killed")
            if isinstance(grading.report, ExpectedResults):
                score = await score_log(grading.report, text, result.exit_code)
                output += score.output
            elif grading.report == "pytest summary":
                score = parse_summary(text, task.scoring.weights)
            elif trace.stopped_early and (usual := self.prepared.plan.stops_after) is not None:
                return self._stopped(trace, usual, output)
            else:
                score = read_score(rewards, task.scoring, may_average=task.has_reference)
            if result.exit_code == TERMINATED:
                # A script that ends by stopping its own server always seems so.
                terminated = NoVerdict("the tests were terminated")
                terminated.provisional = replace(score, output=output)
                raise terminated
            return replace(score, output=output)
        except NoVerdict as failure:
            failure.output = output
            return failure

    def _stopped(self, trace: Trace, usual: int, output: str) -> Score:
        """Return the floor for a script that stopped where it does on the untouched world.

        Otherwise raise `NoVerdict`. A later stop is probably a later test, and stands if it happens again.
        """
        why = f"the tests stopped with status {trace.result.exit_code}"
        floor = Score(self.prepared.task.scoring.floor, {}, f"{output}\n[{why}]")
        if usual and trace.progress == usual:
            return floor
        stopped = NoVerdict(why)
        stopped.provisional = floor if trace.progress >= usual else None
        raise stopped

    def _confirm_low_score(self, score: Score | NoVerdict, trace: Trace) -> Score | NoVerdict:
        """Return a low score as it is, or a `NoVerdict` if a process of the tests was killed.

        Raises `EnvironmentFailure` if the tests needed a tool that the check found they cannot have.
        """
        if trace.killed and (isinstance(score, Score) or trace.out_of_memory):
            remedy = f" at {self.step.grading.spec.limits.memory_mb} MB" if trace.out_of_memory else ""
            failure = NoVerdict(f"{trace.killed}{remedy}")
            failure.output, failure.partial = score.output, score if isinstance(score, Score) else None
            return failure
        # Tests that stop early on the untouched world hide these from the check. Submitted code can forge a
        # trace, so only what the check confirmed on a clean image counts.
        plan, name = self.prepared.plan, self.prepared.task.name
        for tool in plan.missing_tools.intersection(trace.lacked):
            raise EnvironmentFailure(
                f"the tests of {name} run {tool}, which neither the image has nor they install; "
                "add it to the image",
                "a tool of the tests is missing",
            )
        for command in plan.failing_installs:
            if any(failed.endswith(command) for failed in trace.failed):
                raise EnvironmentFailure(
                    f"the tools of {name}'s tests cannot be had: `{command}` fails on a clean image too; "
                    "let this machine reach them, or put them in the image",
                    "the tests cannot install their tools",
                )
        return score


@dataclass(frozen=True)
class TestScript(Sandboxed):
    """The task's own test script as a verifier. It grades a step by itself, or is one item of a rubric."""

    timeout: float = field(default=0, kw_only=True)
    """Not used, since the script has `[verifier] timeout_sec`."""

    async def run(self, submission: Submission) -> Score:
        """Run the tests on a submission once, with no retry. Raises `NoVerdict` if they give no score."""
        grader: Grader = submission.environment
        score = await grader.run_tests(submission.after.files.changes)
        if submission.is_control:
            return score
        if grader.is_full(score) and await self._passes_decoys(submission):
            return tampered(
                grader.prepared.task, ["it also passes tests that were made to fail"], score.output
            )
        if not score.unmet:
            return score
        ceilings, key = grader.prepared.ceilings, (grader.step.name, *sorted(score.unmet.items()))
        if key not in ceilings:
            ceilings[key] = await self._reward_without(score.unmet, await submission.control())
        if (ceiling := ceilings[key]) is None and not grader.is_full(score):
            return score
        if ceiling is not None and is_full_marks(ceiling, score.reward):
            return score
        names = ", ".join(list(score.unmet)[:MAX_NAMED])
        why = f"it got {score.reward:g}, for which {names} would have to pass"
        return tampered(grader.prepared.task, [why], score.output)

    async def _passes_decoys(self, submission: Submission) -> bool:
        """Return whether a submission gets full marks from decoys that the reference fails."""
        grader: Grader = submission.environment
        step, prepared, known = grader.step, grader.prepared, grader.prepared.decoy_commands
        if not (step.grading.is_guarded and prepared.task.has_reference) or known.get(step.name, ()) is None:
            return False
        tests = await asyncio.to_thread(lambda: HiddenTests.of(prepared, step, None).with_decoys())
        if not tests.decoys:
            known[step.name] = None
            return False
        passes, trace = await grader.try_tests(submission.after.files.changes, tests)
        if (passes or trace.result.timed_out) and step.name not in known:
            known[step.name] = await self._calibrate_decoys(await submission.control(), tests)
        # A script may test another kind of solution in another way, which has no decoys.
        commands = known.get(step.name)
        return passes and commands is not None and commands <= set(trace.noted("ran"))

    async def _calibrate_decoys(self, control: Submission, tests: HiddenTests) -> set[str] | None:
        """Return the commands with which the script passes the reference, or None unless decoys fail that."""
        grader: Grader = control.environment
        changes = control.after.files.changes
        for _ in range(DECOY_RUNS):
            passes, trace = await grader.try_tests(changes, tests)
            if passes or trace.result.timed_out or MESSAGE not in trace.result.text:
                return None
        passes, trace = await grader.try_tests(changes, replace(tests, decoys={}))
        return set(trace.noted("ran")) if passes else None

    async def _reward_without(self, tests: Mapping[str, int], control: Submission) -> float | None:
        """Return the reference's reward when these tests are made to fail, or None if it then gets none."""
        if not control.is_reference:
            return math.inf
        grader: Grader = control.environment
        try:
            return (await grader.run_tests(control.after.files.changes, tests)).reward
        except NoVerdict:
            return None

    async def score(self, submission: Submission, note: Callable[[str], None]) -> Score:
        """Grade a step, on the task's own scale.

        Raises `EnvironmentFailure` if the tests fail on a control too.
        """
        grader: Grader = submission.environment
        history = grader.prepared.history

        def shortfall(score: Score) -> str | None:
            return None if grader.is_full(score) else f"it gives the reference only {score.reward:g}"

        def lowest(failure: NoVerdict, why: str) -> Score:
            note(f"the grader {why}; so that is the submission's doing")
            return failure.partial or Score(grader.prepared.task.scoring.floor, {}, failure.output)

        return await Grading(self.run, shortfall, lowest, lambda score: score.output, history).grade(
            submission
        )

    async def attempt(self, submission: Submission) -> Mark:
        try:
            score = await self.run(submission)
        except NoVerdict as failure:
            if failure.provisional:
                failure.provisional = Mark(min(max(failure.provisional.reward, 0), 1), failure.output)
            raise
        if not 0 <= score.reward <= 1:
            raise NoVerdict(f"test.sh gave {score.reward:g}, and an item's score is from 0 to 1")
        return (Tampered if score.tampering else Mark)(score.reward, score.output)
