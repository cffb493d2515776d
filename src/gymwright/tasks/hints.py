"""What a task folder tells an audit."""

from collections.abc import Iterable
from pathlib import Path

from gymwright.core.hints import AuditHints, Candidate
from gymwright.core.tools import ToolCall
from gymwright.sandbox.packing import walk
from gymwright.tasks.config import CandidateTable
from gymwright.tasks.task import Task

MAX_SOURCE_BYTES = 200_000


def hints_of(task: Task) -> AuditHints:
    candidates = list(map(_candidate, task.config.gymwright.candidates))
    tests = [folder for step in task.steps for folder in step.grading.tests]
    solutions = [step.solution for step in task.steps if step.solution]
    return AuditHints(candidates, _source(tests), _source(solutions), is_local=True)


def _source(folders: Iterable[Path]) -> str:
    files = [path for folder in dict.fromkeys(folders) for _, path in walk(folder) if path.is_file()]
    return "\n".join(
        file.read_text(errors="replace") for file in files if file.stat().st_size <= MAX_SOURCE_BYTES
    )


def _candidate(table: CandidateTable) -> Candidate:
    calls = [ToolCall(name="bash", input={"command": table.run})] if table.run else []
    return Candidate(table.name, [*calls, *filter(None, [table.message])], table.reward)
