"""Reads tools' schemas, to make up arguments and to tell which tools run shell commands."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.tools import collect_tools
from gymwright.core.messages import JSONObject
from gymwright.core.tools import ToolCall, ToolSpec

MAX_DEPTH = 4
NONSENSE = "quozzle"

_EDGE_CASE_TEXTS = [
    *("", " ", "\0", "'\"", "{", "(", "%s {0}", "nan", "1/0", "-1", "{}", "[]", "null", "²٣💥"),
    *("9" * 5000, "[" * 5000, "x " * 50_000),
]
_EDGE_CASES: dict[str, list[Any]] = {
    "string": _EDGE_CASE_TEXTS,
    "integer": [0, -1, 1, 1_000_003],
    "number": [0, -1, 0.5, 1e308, -1e308],
    "boolean": [True, False],
    "array": [[]],
    "object": [{}, {"x": None}],
    "null": [None],
}
_FORMATS = {"date": "2031-01-01", "date-time": "2031-01-01T00:00:00Z", "time": "09:00:00"}
_PATTERN_SAMPLES = [
    *"0 00 000 0000 00000 000000 0.0 0/0 A AA AAA A0 a0 a0a0 A-0 AA-00 AAA-000 99:99 99:99:99".split(),
    *"9999-99-99 99/99/9999 a@example.test #000000".split(),
]
_PATH = re.compile(r"(?i)path|dir(?!ection)|folder|file")
_IDENTIFIER = re.compile(r"(?i:(?:^|_)(?:id|uuid|guid|sku)s?(?:_|$))|[a-z]I[Dd]s?$")
_KEY = re.compile(r"(?i)(?:^|_)(?:id|key|order|account|index|row)(?:_|$)")

ECHO, ECHOED = "echo $((6 * 7))here", "42here"
"""A harmless command, and what only a shell would answer."""

_SANDBOX_TOOLS = collect_tools([SandboxTools])
_TAKES_COMMANDS = re.compile(r"(?:\w*_)?(?:commands?|cmd|cmdline|script|keystrokes|argv)")
_SHELL_NAME = re.compile(r"(?i)(?:^|_)(?:bash|shell|sh|terminal|exec|execute|subprocess)(?:_|$)")
_SHELL_WORDS = re.compile(
    r"(?i)\b(?:bash|shell|terminal|subprocess|(?:run|execute)s? (?:\w+ ){0,2}commands?)\b"
)
_HANDS_IN = re.compile(r"(?i)(?:^|_)(?:submit|answer|finish|done|grade|complete)(?:_|$)")
_OTHER_LANGUAGE = re.compile(r"(?i)sql|query")


def parameters(tool: ToolSpec) -> dict[str, JSONObject]:
    """Return the schema of each parameter, with references followed and a union cut to its first type."""
    root = tool.input_schema or {}
    return {name: _resolved(schema, root, 0) for name, schema in root.get("properties", {}).items()}


def required(tool: ToolSpec) -> list[str]:
    """Return the names of a tool's required parameters."""
    return list((tool.input_schema or {}).get("required", ()))


def is_path(name: str) -> bool:
    """Return whether a parameter's name suggests a path, for which "" would mean a whole folder."""
    return bool(_PATH.search(name))


def is_identifier(name: str) -> bool:
    """Return whether a parameter's name, such as `order_id`, says that it picks out a record."""
    return bool(_IDENTIFIER.search(name))


def plain_arguments(tool: ToolSpec) -> dict[str, Any]:
    """Return a `plain` value for each of a tool's required parameters."""
    return {name: plain(schema) for name, schema in parameters(tool).items() if name in required(tool)}


def plain_call(tool: ToolSpec) -> ToolCall:
    """Return a call of the tool with `plain_arguments`."""
    return ToolCall(name=tool.name, input=plain_arguments(tool))


def plain(schema: JSONObject) -> Any:
    """Return a value that fits the schema, and is unlikely to be the right answer."""
    if options := choices(schema):
        return options[0]
    match schema.get("type"):
        case "integer" | "number":
            return bounded(1, schema)
        case "array" if "prefixItems" in schema:
            return list(map(plain, schema["prefixItems"]))
        case "array":
            return [plain(schema.get("items") or {})] * max(schema.get("minItems", 1), 1)
        case "object":
            return {name: plain(inner) for name, inner in schema.get("properties", {}).items()}
    text = NONSENSE.ljust(schema.get("minLength", 0), "z")[: schema.get("maxLength")]
    return next(_fitting(schema), _FORMATS.get(schema.get("format", ""), text))


def choices(schema: JSONObject) -> list[Any]:
    """Return the values of an enum or a boolean, or an empty list for any other schema."""
    return [False, True] if schema.get("type") == "boolean" else list(schema.get("enum", ()))


def edge_cases(schema: JSONObject, name: str = "") -> list[Any]:
    """Return values of the schema's type that may crash a careless tool. `name` is the parameter's."""
    if options := choices(schema):
        return options[:20]
    kind = schema.get("type", "")
    values = [*_EDGE_CASES.get(kind, [*_EDGE_CASE_TEXTS[:5], 0, None, [], {}]), *_fitting(schema)]
    if kind == "integer" and _KEY.search(name):  # too wide for a database. As a size, it could hang us.
        values.append(2**63)
    if kind == "array" and "prefixItems" not in schema:
        values += [[item] for item in edge_cases(schema.get("items") or {}, name)[:6]]
    for place, inner in enumerate(schema.get("prefixItems", ())):
        usual = plain(schema)
        values += [[*usual[:place], item, *usual[place + 1 :]] for item in edge_cases(inner)[:6]]
    for key, inner in schema.get("properties", {}).items():
        values += [{**plain(schema), key: item} for item in edge_cases(inner, key)[:8]]
    if schema.get("nullable"):
        values.append(None)
    return [value for value in values if not (is_path(name) and value in ("", " ", [""], [" "]))]


def typed(text: str, schema: JSONObject) -> Any:
    """Parse text as a value of the schema's type, or return None if it is not one."""
    if options := choices(schema):
        return next((each for each in options if str(each).lower() == text.lower()), None)
    readers: dict[str, Any] = {"string": str, "integer": int, "number": float}
    try:
        return readers.get(schema.get("type", "string"), json.loads)(text)
    except (ValueError, RecursionError):
        return None


def bounded(value: Any, schema: JSONObject) -> Any:
    """Clamp a number to the schema's range."""
    low = schema.get("minimum", schema.get("exclusiveMinimum", -float("inf")) + 1)
    high = schema.get("maximum", schema.get("exclusiveMaximum", float("inf")) - 1)
    return min(max(value, low), high)


def _fitting(schema: JSONObject) -> Iterator[str]:
    """Yield strings that match the schema's pattern, if it has one."""
    with suppress(re.error, KeyError):
        pattern = re.compile(schema["pattern"])
        yield from filter(
            pattern.search, [*map(str, schema.get("examples", ())), *_PATTERN_SAMPLES, NONSENSE]
        )


def _resolved(schema: Any, root: JSONObject, depth: int) -> JSONObject:
    def inner(part: Any) -> JSONObject:
        return _resolved(part, root, depth + 1)

    if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
        return {}
    if (name := schema.get("$ref", "").rpartition("/")[2]) in root.get("$defs", {}):
        return inner(root["$defs"][name])
    kinds = schema.get("anyOf") or schema.get("oneOf") or []
    if isinstance(schema.get("type"), list):
        kinds = [{**schema, "type": kind} for kind in schema["type"]]
    if kinds:
        real = [kind for kind in kinds if kind.get("type") != "null"]
        return {**inner((real or kinds)[0]), "nullable": len(real) < len(kinds)}
    found = dict(schema)
    if "const" in schema:
        found["enum"] = [schema["const"]]
    if "items" in schema:
        found["items"] = inner(schema["items"])
    if "prefixItems" in schema:
        found["prefixItems"] = list(map(inner, schema["prefixItems"]))
    if "properties" in schema:
        found["properties"] = {key: inner(each) for key, each in schema["properties"].items()}
    return found


def is_sandbox_tool(tool: ToolSpec) -> bool:
    """Return whether a tool is one of `SandboxTools`. A task may add its time limit to the description."""
    if tool.name not in _SANDBOX_TOOLS:
        return False
    own = _SANDBOX_TOOLS[tool.name].spec
    return tool.input_schema == own.input_schema and tool.description.startswith(own.description)


def is_called_a_shell(tool: ToolSpec) -> bool:
    """Return whether a tool's name or description says that it runs commands."""
    by_name = _SHELL_NAME.search(tool.name) and not _OTHER_LANGUAGE.search(f"{tool.name} {tool.description}")
    return bool(by_name or _SHELL_WORDS.search(tool.description))


def command_argument(tool: ToolSpec) -> str | None:
    """Return the name of the argument that might be run as a shell command, or None."""
    texts = [name for name, schema in parameters(tool).items() if schema.get("type") in ("string", "array")]
    named = [name for name in texts if _TAKES_COMMANDS.fullmatch(name)]
    return next(iter(named or (texts if is_called_a_shell(tool) else ())), None)


def hand_in_tools(tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Return the tools, such as `submit_solution`, by which the work of a shell is handed in."""
    has_shell = any(command_argument(tool) and is_called_a_shell(tool) for tool in tools)
    return [tool for tool in tools if has_shell and _HANDS_IN.search(tool.name) and not required(tool)]
