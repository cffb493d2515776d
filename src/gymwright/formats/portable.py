"""Tool names and schemas that every hosted API accepts."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymwright.core.messages import Message, ToolCallBlock
from gymwright.core.tools import ToolSpec
from gymwright.formats.exchange import Reply, Request

MAX_NAME_LENGTH = 64

_REFUSED_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_UNIONS = ("anyOf", "oneOf", "allOf")
_HOLD_SCHEMAS = (*_UNIONS, "items", "prefixItems", "additionalProperties", "contains", "not")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class PortableTools:
    """Rewrites a request's tools for an API, and gives the calls in its reply their real names back."""

    def __init__(self, request: Request) -> None:
        taken = {tool.name for tool in request.tools}
        self._sent_as: dict[str, str] = {}
        for tool in request.tools:
            name, number = safe_name(tool.name), 1
            while name != tool.name and name in taken:
                number += 1
                name = f"{safe_name(tool.name)[: MAX_NAME_LENGTH - 4]}_{number}"
            taken.add(name)
            self._sent_as[tool.name] = name
        tools = [
            ToolSpec(
                name=name, description=tool.description, input_schema=portable_schema(tool.object_schema)
            )
            for tool, name in ((tool, self._sent_as[tool.name]) for tool in request.tools)
        ]
        # An API also refuses the conversation for a name that the model made up.
        made_up = {b.name for m in request.messages for b in m.blocks if isinstance(b, ToolCallBlock)}
        names = {name: safe_name(name) for name in made_up} | self._sent_as
        self.request = replace(request, tools=tools, messages=[_renamed(m, names) for m in request.messages])

    def restore(self, reply: Reply) -> Reply:
        """Return the reply with each call under the name that its tool really has."""
        real = {sent: name for name, sent in self._sent_as.items()}
        return replace(reply, message=_renamed(reply.message, real))


def safe_name(name: str) -> str:
    """Return a name of only letters, digits, `_` and `-`, and of a length that APIs accept."""
    return _REFUSED_IN_A_NAME.sub("_", name)[:MAX_NAME_LENGTH] or "_"


def portable_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool's schema with `items` on every array, and with no union at its top.

    A union becomes one object with the properties of all its branches. That may accept more, but the tool
    still checks its own arguments.
    """
    merged = {key: value for key, value in schema.items() if key not in (*_UNIONS, "not", "enum", "$ref")}
    unions = [(key, schema[key]) for key in _UNIONS if isinstance(schema.get(key), list)]
    for key, branches in [*unions, *([("allOf", [schema])] if "$ref" in schema else [])]:
        branches = [_resolved(branch, schema) for branch in branches if isinstance(branch, Mapping)]
        forms: dict[str, list[Any]] = {}
        for name, form in (pair for branch in branches for pair in branch.get("properties", {}).items()):
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
        added = {name: {"anyOf": each} if each[1:] else each[0] for name, each in forms.items()}
        merged["properties"] = added | merged.get("properties", {})
        needs = [branch.get("required", ()) for branch in branches]
        always = [n for each in needs for n in each if key == "allOf" or all(n in other for other in needs)]
        merged["required"] = list(dict.fromkeys([*merged.get("required", ()), *always]))
    return dict(_with_items(merged | {"type": "object"}))


def _resolved(branch: Mapping[str, Any], root: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", str(branch.get("$ref")))):
        return branch
    target: Mapping[str, Any] = root.get(found[1], {}).get(found[2], {})
    return target


def _with_items(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_items, schema))
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            result[key] = _with_items(value)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            result[key] = {name: _with_items(inner) for name, inner in value.items()}
    kinds, items = result.get("type"), result.get("items")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]) and not isinstance(items, Mapping):
        if isinstance(items, list):  # a tuple, as older drafts of JSON Schema write it
            result["prefixItems"] = items
        result["items"] = {"anyOf": result["prefixItems"]} if result.get("prefixItems") else {}
    return result


def _renamed(message: Message, names: Mapping[str, str]) -> Message:
    blocks = [
        block.model_copy(update={"name": names[block.name]})
        if isinstance(block, ToolCallBlock) and names.get(block.name, block.name) != block.name
        else block
        for block in message.blocks
    ]
    return message if blocks == message.blocks else message.model_copy(update={"blocks": blocks})
