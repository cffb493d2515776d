"""The store's tables, and what is copied out of a transcript to make a whole run quick to query."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gymwright.core.outcome import Graded, Outcome

FORMAT = 1
PHASES = ("setup", "model", "tools", "grading")

SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, created REAL NOT NULL, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rollouts (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL REFERENCES runs,
    environment TEXT NOT NULL, split TEXT NOT NULL, task INTEGER NOT NULL, "group" INTEGER NOT NULL,
    sample INTEGER NOT NULL, seed INTEGER, attempt INTEGER NOT NULL, step INTEGER, source INTEGER,
    reward REAL, cause TEXT, stop TEXT NOT NULL, seconds REAL NOT NULL,
    prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, group_score REAL,
    flags TEXT NOT NULL, failed TEXT NOT NULL,
    {", ".join(f"{phase}_seconds REAL NOT NULL" for phase in PHASES)},
    superseded INTEGER NOT NULL DEFAULT 0,
    UNIQUE (run, "group", sample, attempt)
);
CREATE INDEX IF NOT EXISTS by_task
    ON rollouts (run, superseded, environment, split, task, reward, flags, failed);
CREATE INDEX IF NOT EXISTS by_result ON rollouts (run, superseded, failed, flags, cause, reward);
CREATE TABLE IF NOT EXISTS transcripts (
    rollout INTEGER PRIMARY KEY REFERENCES rollouts,
    task TEXT NOT NULL, body TEXT NOT NULL, states TEXT NOT NULL, segments BLOB NOT NULL
);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (text, content = '', columnsize = 0);
PRAGMA user_version = {FORMAT};
"""

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_NOT_WORDS = ("data", "detail", "signature", "type", "role", "id", "tool_call_id", "kind", "rubric")


def failed_items(outcome: Outcome) -> str:
    """Those short of 1, a name to a line."""
    verdicts = outcome.item_verdicts if isinstance(outcome, Graded) else ()
    return "\n".join(each.name for each in verdicts if each.score < 1 and not each.skipped)


def searchable(body: Mapping[str, Any]) -> str:
    outside = [step for step in body["steps"] if step["outside"]]
    return storable(_COLOUR.sub("", "\n".join(_texts([body["messages"], outside, body["outcome"]]))))


def storable(text: str) -> str:
    """Without lone surrogates, which neither SQLite nor Arrow takes."""
    return text.encode(errors="replace").decode()


def _texts(value: Any, is_ours: bool = True) -> Iterator[str]:
    """Within a call's input the keys are the model's, so none is left out there."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, is_ours)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not (is_ours and key in _NOT_WORDS):
                yield from _texts(item, is_ours and key != "input")
