"""Makes up calls that a tool is likely to accept, from its schema, its docstring and what the agent sees."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from random import Random
from typing import Any

from gymwright.audit.prose import MAX_TEXT, lists_in
from gymwright.audit.schemas import NONSENSE, bounded, choices, is_path, parameters, plain, required, typed
from gymwright.core.messages import JSONObject
from gymwright.core.tools import ToolCall, ToolSpec
from gymwright.harness.player import Move

MAX_VALUES = 40

_RANGE = re.compile(r"(?<![\w.-])(-?\d{1,6}) ?(?:to|through|and|\.\.+|[-\u2013]) ?(-?\d{1,6})(?![\w-]|\.\d)")
_CODED = re.compile(r"(?<![\w.])(\d{1,3}) ?(?:=|:|->|\(|- )")
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"\n]{1,40})"(?!:)|'([^'\n]{1,40})'(?!:)|`([^`\n]{1,40})`)(?!\w)""")
_BRACKETED = re.compile(r"\[[^][\n\"']{1,40}\]|<(\w+)>[^<\n]{1,40}</\1>")
_OFFERED = re.compile(
    r"(?i)(?<![a-z])(?:legal|valid|available|allowed|admissible|possible)[ _]?\w*[\"']?(?: are|:| =) *(.+)"
)
_NUMBER = re.compile(r"(?<![\w.-])\d{1,6}(?![\w-]|\.\d)")
_WORD = re.compile(r"[\w-]{1,30}")
_REACHES_OUT = re.compile(r"(?i)url|uri\b|link|href|endpoint|host|address|domain|e-?mail|phone")
_ADDRESS = re.compile(r"://|@|\w\.[A-Za-z]{2}|\d+\.\d+\.\d+")


class CallMaker:
    """Draws random moves for one task, and learns from their outputs which values are accepted.

    With no tools, its moves are text turns. It never passes on a path or an address that it has read.
    """

    def __init__(self, tools: Sequence[ToolSpec], prompt: str, random: Random) -> None:
        self._tools, self._prompt, self._random = tools, prompt, random
        self._schemas = {tool.name: parameters(tool) for tool in tools}
        self._in_prompt = values_in(prompt)
        self._documented = {
            (tool.name, name): _documented(tool, name, schema)
            for tool in tools
            for name, schema in self._schemas[tool.name].items()
        }
        self._accepted: defaultdict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
        """The values of each tool's parameter that have been accepted, by their `repr`."""
        self._refused: Counter[tuple[str, str, str]] = Counter()
        self._seen = prompt

    def start_episode(self) -> None:
        """Forget the last episode's last output, and keep what has been learnt."""
        self._seen = self._prompt

    def next_move(self) -> Move:
        """Return a random move."""
        if not self._tools:
            examples = [found[0] for found in _BRACKETED.finditer(self._prompt[:MAX_TEXT])]
            pool = _safe(_offered(self._seen) or examples or self._in_prompt)
            return self._random.choice(pool or [NONSENSE])
        tool = self._random.choice(self._tools)
        schemas, needed = self._schemas[tool.name], required(tool)
        # An action's fields are often all optional, although each kind of action needs some of them.
        names = [name for name in schemas if name in needed or self._random.random() < 0.7]
        names = [name for name in names if name in needed or schemas[name].get("type") != "object"]
        return ToolCall(
            name=tool.name, input={name: self._value(tool.name, name, schemas[name]) for name in names}
        )

    def observe(self, move: Move, output: str, is_error: bool) -> None:
        """Take note of a move's output, which may offer values, and of whether the move was accepted."""
        self._seen = output
        if isinstance(move, ToolCall):
            for name, value in move.input.items():
                if is_error:
                    self._refused[move.name, name, repr(value)] += 1
                else:
                    self._accepted[move.name, name][repr(value)] = value

    def _value(self, tool: str, name: str, schema: JSONObject) -> Any:
        """Return a value for a parameter, or for a part of one."""
        random, kind = self._random, schema.get("type", "string")
        if is_path(name) or _REACHES_OUT.search(name):
            return plain(schema)
        if options := choices(schema):
            return random.choice(options)
        if kind == "object":
            return {key: self._value(tool, key, part) for key, part in schema.get("properties", {}).items()}
        if kind == "array":
            parts = schema.get("prefixItems") or [schema.get("items") or {}] * len(plain(schema))
            return [self._value(tool, name, part) for part in parts]
        low, high = bounded(-(10**9), schema), bounded(10**9, schema)
        if kind in ("integer", "number") and -(10**9) < low <= high < 10**9:
            return random.randint(int(low), int(high)) if kind == "integer" else random.uniform(low, high)
        accepted = self._accepted[tool, name]

        def usable(texts: Iterable[str]) -> list[Any]:
            values = [value for text in _safe(texts) if (value := typed(text, schema)) is not None]
            values = [value for value in values if isinstance(value, str) or abs(value) < 10**6]
            return [v for v in values if repr(v) in accepted or self._refused[tool, name, repr(v)] < 2]

        for texts in (_offered(self._seen), self._documented.get((tool, name), ())):
            if values := usable(texts):
                return random.choice(values)
        if len(accepted) > 1 and random.random() < 0.5:
            return random.choice(list(accepted.values()))
        values = []
        if kind == "string":
            values = usable([*values_in(self._seen), *self._in_prompt])
        elif random.random() < 0.5:  # a number that it has read may be an id, or may be only a score
            values = usable([*_NUMBER.findall(self._seen[:MAX_TEXT])[:MAX_VALUES], *self._in_prompt])
        return random.choice(values or usable(map(str, range(10))) or [plain(schema)])


def values_in(text: str) -> list[str]:
    """Return what a text presents as values: ranges, codes such as `0=left`, quotations and lists."""
    text = text[:MAX_TEXT]
    found = ["".join(groups) for groups in _QUOTED.findall(text)]
    for low, high in ((int(a), int(b)) for a, b in _RANGE.findall(text)):
        found += map(str, range(low, high + 1, max((high - low) // 10, 1)))
    found += _CODED.findall(text)
    found += [item for listed in lists_in(text, 2) for item in listed.items]
    found += [each[0] for each in _BRACKETED.finditer(text)]
    return list(dict.fromkeys(found))[: 5 * MAX_VALUES]


def _documented(tool: ToolSpec, name: str, schema: JSONObject) -> list[str]:
    """Return the values that are stated for a parameter, from the most specific text that states any."""
    whole = f"{tool.description}\n{(tool.input_schema or {}).get('description', '')}"
    own = re.findall(rf"(?m)^( *){re.escape(name)}(?: \(.*\))?:(.*(?:\n\1 +\S.*)*)", whole)
    examples = list(map(str, schema.get("examples", ())))
    for text in (schema.get("description", ""), *(text for _, text in own), whole):
        values = [value for value in [*examples, *values_in(text)] if typed(value, schema) is not None]
        if len(values) > 1:
            return values[:MAX_VALUES]
    return examples


def _offered(output: str) -> list[str]:
    """Return the values that an output lists as legal now, as in `"legal_actions": [0, 2]`."""
    for rest in _OFFERED.findall(re.sub(r"([\[,])\n\s*|\n\s*(?=\])", r"\1", output[-MAX_TEXT:]))[-1:]:
        with suppress(ValueError, RecursionError):
            if isinstance(listed := json.JSONDecoder().raw_decode(rest)[0], list):
                return list(map(str, listed[:MAX_VALUES]))
        return values_in(rest)[:MAX_VALUES] or _WORD.findall(rest)[:1]
    return []


def _safe(texts: Iterable[str]) -> list[str]:
    return [text for text in texts if not (_ADDRESS.search(text) or text.startswith(("/", "~", "..")))]
