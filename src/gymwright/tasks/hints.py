"""What a task folder tells an audit."""

from gymwright.core.hints import AuditHints, Candidate
from gymwright.core.tools import ToolCall
from gymwright.sandbox.packing import walk
from gymwright.tasks.config import CandidateTable
from gymwright.tasks.task import Task

MAX_SOURCE_BYTES = 200_000


def hints_of(task: Task) -> AuditHints:
    files = [path for folder in task.steps[0].grading.tests for _, path in walk(folder) if path.is_file()]
    sources = [file.read_text(errors="replace") for file in files if file.stat().st_size <= MAX_SOURCE_BYTES]
    return AuditHints(list(map(_candidate, task.config.gymwright.candidates)), "\n".join(sources), True)


def _candidate(table: CandidateTable) -> Candidate:
    calls = [ToolCall(name="bash", input={"command": table.run})] if table.run else []
    return Candidate(table.name, [*calls, *filter(None, [table.message])], table.reward)
