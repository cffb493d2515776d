"""Gives a row's reward from the log of its tests, by the rules of its publishers."""

import re
from typing import Any

from gymwright.core.errors import EnvironmentFailure
from gymwright.grading.control import NoVerdict
from gymwright.grading.verifiers.limited import TooSlow, pool
from gymwright.tasks.rewards import Score
from gymwright.tasks.task import ExpectedResults
from gymwright.utils.concurrency import run_in_thread

PARSER_SECONDS = 60
MAX_NAMED = 5

_DURATION = re.compile(r"(?i) ?[\[(] ?[\d.]{1,12} ?m?s ?[\])]$| in [\d.]{1,12} m?sec\b")


async def ask_publisher(function: str, *arguments: Any) -> Any:
    """Call a function of `test_logs` in a worker. Raises `TooSlow` if that takes too long."""
    job, harmless = [function, *arguments], ["parse", "r2e-gym", "", ""]
    return await run_in_thread(pool.run, "test_logs", PARSER_SECONDS, job, control=harmless)


async def score_log(expected: ExpectedResults, log: str, exit_code: int) -> Score:
    """Return 1 if the log shows what is expected, and otherwise 0, with the tests that differ as `output`.

    Raises `NoVerdict` if the log cannot be parsed, or not in time.
    """
    try:
        found: dict[str, str] = await ask_publisher("parse", *expected.parser, log)
    except (TooSlow, EnvironmentFailure) as error:  # submitted code may have printed what breaks a parser
        raise NoVerdict(f"the tests' log cannot be read: {error}") from None
    if not expected.is_complete:
        found = {without_duration(name): status for name, status in found.items()}
    wrong = [name for name, allowed in expected.statuses.items() if found.get(name) not in allowed]
    wrong += [name for name in found if expected.is_complete and name not in expected.statuses]
    if wrong:
        named = ", ".join(f"{name:.200} ({found.get(name, 'no result')})" for name in wrong[:MAX_NAMED])
        return Score(0, {}, f"\n[{len(wrong)} of {len(expected.statuses)} tests went wrong: {named}]")
    if exit_code and {"FAILED", "ERROR"}.isdisjoint(found.values()):
        return Score(0, {}, f"\n[the log shows no failure, but the tests exited with {exit_code}]")
    return Score(1, {})


def without_duration(name: str) -> str:
    """Return a test's name without the time that it took, which some runners add."""
    return name if ".py::" in name else _DURATION.sub("", name)  # pytest's brackets hold parameters
