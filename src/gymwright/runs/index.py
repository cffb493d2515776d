"""The store's tables that are derived from its transcripts: the search index, and each rollout's scores.

Text is split into tokens here, and not by SQLite, whose tokenizers drop punctuation and take a sentence of
Chinese for one word. A token is a word, a symbol, or one character of a script that has no spaces.
"""

import json
import re
import sqlite3
import string
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from gymwright.core.logs import without_colours
from gymwright.core.messages import encodable
from gymwright.formats.exchange import NOT_RUN
from gymwright.formats.openai_chat import MALFORMED

Body = Mapping[str, Any]
"""A rollout as its transcript stores it, in JSON."""

_TOKENIZER = "ascii tokenchars '{}'".format(string.punctuation.replace("'", "''")).replace('"', '""')
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
    "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"  # kana, Han and Hangul
)
_TOKEN = re.compile(rf"[^\W_{_UNSPACED}]+|[^\s\0-\x1f\x7f]")
_ASCII_TOKEN = re.compile(r"[a-z0-9]+|[!-~]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_BREAK = " || "
"""It keeps a phrase from running from one text into the next. No query has a token of two symbols."""


def create(database: sqlite3.Connection, schema: str = "main") -> None:
    """Make the tables in a schema, and fill them from the transcripts that are already there."""
    database.execute(
        f"CREATE VIRTUAL TABLE {schema}.words "
        f"""USING fts5 (text, content = '', columnsize = 0, tokenize = "{_TOKENIZER}")"""
    )
    database.execute(f"CREATE TABLE {schema}.scores (rollout INTEGER PRIMARY KEY, scores TEXT NOT NULL)")
    for number, task, body in database.execute("SELECT rollout, task, body FROM transcripts"):
        if entry := stored_entry(task, body):
            add(database, number, entry)


def stored_entry(task: str, body: str) -> tuple[str, str] | None:
    """Return `entry_of` a stored transcript, or None if that is damaged."""
    try:
        return entry_of(json.loads(task), json.loads(body))
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def entry_of(task: Mapping[str, Any], body: Body) -> tuple[str, str]:
    """Return what the two tables hold of a rollout: its tokens, and its verdicts' scores as JSON."""
    texts = _BREAK.join(" ".join(_tokens(without_colours(text))) for text in _texts(task, body) if text)
    verdicts = body["outcome"].get("verdicts", ())
    scores = {each["name"]: each["score"] for each in verdicts if not each.get("skipped")}
    return texts, json.dumps(scores, sort_keys=True)


def add(database: sqlite3.Connection, number: int, entry: tuple[str, str]) -> None:
    """Index the rollout with this id."""
    database.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", [number, entry[0]])
    database.execute("INSERT INTO scores VALUES (?, ?)", [number, entry[1]])


def remove(database: sqlite3.Connection, number: int, entry: tuple[str, str] | None) -> None:
    """Take a rollout out of the tables. The search index keeps no text, so it is told what to forget."""
    if database.execute("DELETE FROM scores WHERE rollout = ?", [number]).rowcount and entry:
        database.execute("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", [number, entry[0]])


def phrase(text: str) -> str:
    """Return a full-text query for a text's tokens in order. A last word of three letters may be a prefix."""
    tokens = _tokens(text)
    is_prefix = bool(tokens) and len(tokens[-1]) > 2 and not tokens[-1].isdecimal()
    return '"{}"'.format(" ".join(tokens).replace('"', '""')) + "*" * is_prefix


def _tokens(text: str) -> list[str]:
    """Split a text, without its case and accents, and whichever way its characters are composed."""
    if text.isascii():
        return _ASCII_TOKEN.findall(text.lower())
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", encodable(text)).casefold())
    return _TOKEN.findall(unicodedata.normalize("NFC", plain))


def _texts(task: Mapping[str, Any], body: Body) -> Iterator[str]:
    """Yield what the task is called, and what the model, the environment and the grader wrote."""
    yield from _values(task.get("name"))
    for block in (block for message in body["messages"] for block in _blocks(message)):
        if block["type"] == "tool_call":
            yield from _values([block["name"], block["input"], (block["detail"] or {}).get(MALFORMED)])
        else:
            yield from (each.get("text", "") for each in block.get("blocks", [block]))
    for step in body["steps"]:
        if step["outside"]:
            yield from _values([step["tool"], step["input"], step["output"]])
    outcome = body["outcome"]
    yield from (verdict["evidence"] for verdict in outcome.get("verdicts", ()))
    yield from _values([outcome.get(key) for key in ("notes", "reason", "output")])


def _blocks(message: Mapping[str, Any]) -> list[Any]:
    return [*message["blocks"], *(message["detail"] or {}).get(NOT_RUN, ())]


def _values(value: Any) -> Iterator[str]:
    """Yield the keys and values in JSON data, as text."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _values(item)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)
