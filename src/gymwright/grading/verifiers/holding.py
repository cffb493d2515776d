"""Verifiers that find a text, and give it to another verifier as if it were the final message."""

from abc import abstractmethod
from dataclasses import replace

from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Check, Mark, Verifier, as_verifier


class Holding(Verifier):
    holds: Check | None

    def __post_init__(self) -> None:
        if self.holds is not None:
            as_verifier(self.holds)

    @abstractmethod
    async def find(self, submission: Submission) -> str | Mark:
        """The text, or the mark if that is already decided."""

    @property
    def costly(self) -> bool:
        return self.holds is not None and as_verifier(self.holds).costly

    def require(self) -> None:
        if self.holds is not None:
            as_verifier(self.holds).require()

    async def check(self, submission: Submission) -> Mark:
        async def control() -> Submission:
            found = await self.find(other := await submission.control())
            return replace(other, message=found if isinstance(found, str) else "")

        if isinstance(found := await self.find(submission), Mark):
            return found
        assert self.holds is not None
        return await as_verifier(self.holds).check(replace(submission, message=found, replay=control))
