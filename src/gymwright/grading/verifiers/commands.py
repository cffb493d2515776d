"""A verifier that runs a command in a fresh sandbox with the agent's files."""

from dataclasses import dataclass, field
from pathlib import Path

from gymwright.core.outcome import MAX_OUTPUT
from gymwright.grading.control import Sandboxed
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark
from gymwright.grading.verifiers.arguments import POSITIVE, TEXT, WHOLE, check_fields, folder_of
from gymwright.sandbox import Snapshot
from gymwright.sandbox.packing import Packer
from gymwright.utils.concurrency import run_in_thread


@dataclass(frozen=True)
class Command(Sandboxed):
    """A command exits with this status, in a fresh sandbox that has what was handed over."""

    command: str
    exit_code: int = 0
    tests: Path | None = None
    """A folder to put at /tests first. Code that the command runs can read it."""
    timeout: float = field(default=120, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, command=TEXT, exit_code=WHOLE, timeout=POSITIVE)
        object.__setattr__(self, "tests", folder_of(self.tests))

    async def attempt(self, submission: Submission) -> Mark:
        async with await submission.after.files.open() as sandbox:
            if self.tests:
                await sandbox.put(await run_in_thread(_packed, self.tests))
            result = self.ended(
                await sandbox.run(self.command, timeout=self.timeout, output_bytes=MAX_OUTPUT)
            )
        if result.exit_code != self.exit_code:
            await self.started(result, submission)
        return Mark(
            result.exit_code == self.exit_code, f"exited with {result.exit_code}\n{result.text}".strip()
        )


def _packed(folder: Path) -> Snapshot:
    with Packer() as packer:
        packer.remove("/tests")
        packer.folder("/tests")
        packer.copy_all(folder, "/tests", scripts=True)
    return packer.snapshot
