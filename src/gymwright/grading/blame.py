"""When a grader that runs the agent's work fails, finding out whose fault it is."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from gymwright.core.errors import Breakage
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark, Verifier
from gymwright.sandbox import Result, SandboxError, SandboxWrecked
from gymwright.sandbox.command import CANNOT_START, KILLED, NOT_FOUND
from gymwright.sandbox.errors import BadSnapshot

T = TypeVar("T")


class Unclear(Exception):
    """The grader gave no verdict. Whose fault that is, is still to be found."""

    doubtful: Any = None
    """What it gave before it seemed to be cut short. If both tries give one, that was its own way to end."""


async def twice(attempt: Callable[[], Awaitable[T]]) -> T:
    """Or once, if that works. A sandbox that was lost does not count as one of the two."""
    failed: Unclear | None = None
    was_lost = False
    while True:
        try:
            return await attempt()
        except Unclear as failure:
            if failed and failed.doubtful and failure.doubtful:
                return failure.doubtful  # type: ignore[no-any-return]
            if failed:
                raise
            failed = failure
        except SandboxError:
            if was_lost:
                raise
            was_lost = True


class Sandboxed(Verifier):
    """Runs the agent's work in a fresh sandbox. Failing twice, where a control does not, scores 0."""

    keeps_time = True
    timeout: float

    @abstractmethod
    async def attempt(self, submission: Submission) -> Mark:
        """Raises `Unclear` if it gets no verdict."""

    async def check(self, submission: Submission) -> Mark:
        try:
            return await twice(partial(self._attempt, submission))
        except Unclear as failure:
            why = str(failure)
        control = await submission.control()
        what = "the reference" if control.is_reference else "a control"
        cause = f"the grader fails on {what} too"
        try:
            mark = await twice(partial(self._attempt, control))
        except Unclear as failure:
            raise Breakage(f"{cause}: {failure}", cause) from failure
        if control.is_reference and mark.score < 1:
            raise Breakage(f"{cause}: {mark.evidence}", cause)
        return Mark(0, f"failed twice, and works on {what}: {why}")

    def ended(self, result: Result) -> Result:
        """Raises `Unclear` unless the command ended by itself."""
        if result.timed_out:
            raise Unclear(f"it took longer than {self.timeout:g} s")
        if result.exit_code == KILLED:
            raise Unclear("it was killed")
        return result

    async def started(self, result: Result, submission: Submission) -> Result:
        """Raises `Unclear` if the image may lack the program. With no reference, the agent is likelier to."""
        missing = result.exit_code in (CANNOT_START, NOT_FOUND)
        if missing and (submission.is_reference or (await submission.control()).is_reference):
            raise Unclear(f"it exited with {result.exit_code}: {result.text[-300:]}")
        return result

    async def _attempt(self, submission: Submission) -> Mark:
        try:
            return await self.attempt(submission)
        except (SandboxWrecked, BadSnapshot) as error:
            raise Unclear(str(error)) from error
