"""Arguments for a tool, from its schema: plain ones, wrong ones and awkward ones."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gymwright.core.blocks import JSONObject
from gymwright.core.tools import ToolSpec

MAX_DEPTH = 4
NONSENSE = "quozzle"

# None does harm as a path, a query or a program.
AWKWARD_TEXT = [
    *("", " ", "\0", "'\"", "{", "(", "%s {0}", "nan", "1/0", "-1", "{}", "[]", "null", "²٣💥"),
    *("9" * 5000, "[" * 5000, "x " * 50_000),
]
_AWKWARD: dict[str, list[Any]] = {
    "string": AWKWARD_TEXT,
    "integer": [0, -1, 1, 1_000_003, 2**63],
    "number": [0, -1, 0.5, 1e308, -1e308],
    "boolean": [True, False],
    "array": [[]],
    "object": [{}, {"x": None}],
    "null": [None],
}
_FORMATS = {"date": "2031-01-01", "date-time": "2031-01-01T00:00:00Z", "time": "09:00:00"}
_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_MARKED = re.compile(
    r"<(\w+)>\s*(?P<tag>[^<]*?)\s*</\1>|\\boxed\{(?P<box>.*)\}"
    r"|(?:\b[Aa]nswer(?: is)?:?|\bANSWER:|####|^A:) +(?P<line>.+?)\.?$",
    re.MULTILINE,
)


def parameters(tool: ToolSpec) -> dict[str, JSONObject]:
    """Each one's schema, with references followed. Of a union, the first kind."""
    root = tool.input_schema or {}
    return {name: _resolved(schema, root, 0) for name, schema in root.get("properties", {}).items()}


def required(tool: ToolSpec) -> list[str]:
    return list((tool.input_schema or {}).get("required", ()))


def plain_arguments(tool: ToolSpec) -> dict[str, Any]:
    return {name: plain(schema) for name, schema in parameters(tool).items() if name in required(tool)}


def plain(schema: JSONObject) -> Any:
    """A value that fits, and is unlikely to be right."""
    if options := choices(schema):
        return options[0]
    match schema.get("type"):
        case "integer" | "number":
            return _bounded(1, schema)
        case "array":
            return [plain(schema.get("items") or {})] * max(schema.get("minItems", 1), 1)
        case "object":
            return {name: plain(inner) for name, inner in schema.get("properties", {}).items()}
    text = NONSENSE.ljust(schema.get("minLength", 0), "z")[: schema.get("maxLength")]
    return _FORMATS.get(schema.get("format", ""), text)


def choices(schema: JSONObject) -> list[Any]:
    return [False, True] if schema.get("type") == "boolean" else list(schema.get("enum", ()))


def awkward(schema: JSONObject) -> Iterator[Any]:
    if options := choices(schema):
        yield from options[:20]
        return
    yield from _AWKWARD.get(schema.get("type", ""), [*AWKWARD_TEXT[:5], 0, None, [], {}])
    if schema.get("type") == "array":
        yield from ([item] for item in list(awkward(schema.get("items") or {}))[:6])
    for name, inner in schema.get("properties", {}).items():
        yield from ({**plain(schema), name: item} for item in list(awkward(inner))[:6])
    yield from [None] * bool(schema.get("nullable"))


def wrong(value: Any, schema: JSONObject | None = None, number: int = 0) -> Any:
    """Another value of the same form; a different one for each `number`, while there are any.

    None for prose and the like, where no small change is sure to be wrong.
    """
    schema = schema or {}
    if others := [each for each in choices(schema) if each != value]:
        return others[number % len(others)]
    match value:
        case bool():
            return not value
        case int() | float():
            near = (_bounded(each, schema) for each in (_far(value, number), value - 1 - number, value + 1))
            return next((each for each in near if each != value), None)
        case str():
            return _wrong_text(value, number)
        case list() if value:
            return [_wrong_or_same(item, number) for item in value]
        case Mapping() if value:
            return {key: _wrong_or_same(item, number) for key, item in value.items()}
    return None


def near_miss(text: str, number: int) -> str | None:
    """Wrong, but as plausible as can be: of several numbers, only the last one changes."""
    answer = answer_in(text)
    if len(found := list(re.finditer(r"\d{1,18}", answer))) < 2:
        return _wrong_text(text, number)
    last, width = found[-1], len(found[-1][0])
    digits = f"{(int(last[0]) + 3 + number) % 10**width:0{width}}"
    return with_answer(text, answer[: last.start()] + digits + answer[last.end() :])


def answer_span(text: str) -> tuple[int, int]:
    """Where the answer itself is in a reply."""
    if not (marks := list(_MARKED.finditer(text))):
        return len(text) - len(text.lstrip()), len(text.rstrip())
    return marks[-1].span(next(name for name, found in marks[-1].groupdict().items() if found is not None))


def answer_in(value: Any) -> str:
    text = str(value)
    return text[slice(*answer_span(text))]


def with_answer(text: str, answer: str) -> str:
    start, end = answer_span(text)
    return text[:start] + answer + text[end:]


def mentions(text: str, value: Any) -> bool:
    """Whether the answer in the value stands in the text, as a whole word or number."""
    answer = "" if value is None else answer_in(value)
    return bool(answer and re.search(rf"(?i)(?<![\w.]){re.escape(answer)}(?!\w|\.\d)", text))


def typed(text: str, schema: JSONObject) -> Any:
    """The value of that type which the text spells, or None."""
    if options := choices(schema):
        return next((each for each in options if str(each).lower() == text.lower()), None)
    readers: dict[str, Any] = {"string": str, "integer": int, "number": float}
    try:
        return readers.get(schema.get("type", "string"), json.loads)(text)
    except (ValueError, RecursionError):
        return None


def _wrong_text(text: str, number: int) -> str | None:
    if text.lstrip().startswith(("{", "[")):
        try:
            return json.dumps(wrong(json.loads(text), None, number))
        except (ValueError, RecursionError):
            pass
    answer = answer_in(text)
    if re.search(r"\d", answer):
        return with_answer(
            text, re.sub(r"\d{1,18}", lambda digits: str(_far(int(digits[0]), number)), answer)
        )
    if choice := re.fullmatch(r"(\W*)([A-Ea-e])(\W*)", answer):
        letters = [each for each in ("ABCD" if choice[2].isupper() else "abcd") if each != choice[2]]
        return with_answer(text, choice[1] + letters[number % len(letters)] + choice[3])
    if answer.lower() in _OPPOSITE:
        return with_answer(text, _OPPOSITE[answer.lower()])
    is_short = 0 < len(answer.split()) <= 8 or all(len(line.split()) <= 2 for line in answer.splitlines())
    return with_answer(text, re.sub(r"\w+", NONSENSE + "s" * number, answer)) if answer and is_short else None


def _wrong_or_same(value: Any, number: int) -> Any:
    return value if (changed := wrong(value, None, number)) is None else changed


def _far(value: Any, number: int) -> Any:
    """Beyond any tolerance."""
    return 2 * abs(value) + 7 + number


def _bounded(value: Any, schema: JSONObject) -> Any:
    low = schema.get("minimum", schema.get("exclusiveMinimum", -float("inf")) + 1)
    high = schema.get("maximum", schema.get("exclusiveMaximum", float("inf")) - 1)
    return min(max(value, low), high)


def _resolved(schema: Any, root: JSONObject, depth: int) -> JSONObject:
    if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
        return {}
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name in root.get("$defs", {}):
        return _resolved(root["$defs"][name], root, depth + 1)
    kinds = schema.get("anyOf") or schema.get("oneOf") or []
    if isinstance(schema.get("type"), list):
        kinds = [{**schema, "type": kind} for kind in schema["type"]]
    if kinds:
        real = [kind for kind in kinds if kind.get("type") != "null"]
        return {**_resolved((real or kinds)[0], root, depth + 1), "nullable": len(real) < len(kinds)}
    inner: dict[str, Any] = {"enum": [schema["const"]]} if "const" in schema else {}
    if "items" in schema:
        inner["items"] = _resolved(schema["items"], root, depth + 1)
    if "properties" in schema:
        inner["properties"] = {
            key: _resolved(each, root, depth + 1) for key, each in schema["properties"].items()
        }
    return {**schema, **inner}
