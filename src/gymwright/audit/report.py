"""What an audit found. Plain data, which is stored with its run."""

from typing import Literal

from pydantic import BaseModel

LEFT_OUT = "as asked"
"""The note of a check that `--skip` names."""


class Finding(BaseModel):
    check: str
    task: int
    task_name: str | None = None
    summary: str
    reward: float | None = None
    """What the rollout earned. None if it was invalid, or there is none."""
    rollout: int | None = None
    """In the store."""
    mend: str


class CheckResult(BaseModel):
    name: str
    status: Literal["passed", "failed", "warned", "skipped", "error"]
    tasks: int
    """How many it applied to."""
    note: str = ""
    """Why it was skipped on some or all, or could not run."""


class Report(BaseModel):
    run: str
    environment: str
    digest: str | None
    """Of the grader. The report holds for no other."""
    split: str
    tasks: list[int]
    split_size: int
    is_partial: bool
    """Only the checks that were named ran."""
    checks: list[CheckResult]
    findings: list[Finding]
    warnings: list[Finding]
    episodes: int
    seconds: float
    median_grading_seconds: float | None

    @property
    def ok(self) -> bool:
        return not (self.findings or self.named("error"))

    def named(self, status: str) -> list[str]:
        """The checks that ended so."""
        return [result.name for result in self.checks if result.status == status]
