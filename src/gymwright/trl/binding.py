"""A tool as a typed, documented method, which is the only form in which TRL takes one."""

import inspect
import keyword
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from gymwright.core.tools import ToolSpec
from gymwright.trl.hints import description_of, hint_of, inlined, rules_across_arguments, takes_null

# transformers cuts a docstring at these words, wherever they stand.
_SECTIONS = ("Args", "Returns", "Raises")
_SECTION_HEADING = re.compile(f"({'|'.join(_SECTIONS)}):")
_CHOICES_SUFFIX = re.compile(r"\(choices:.*\)$", re.IGNORECASE)


def tool_methods(tools: Sequence[ToolSpec], taken: Collection[str], *, is_async: bool) -> dict[str, Any]:
    """Methods by attribute name. TRL shows and dispatches on `__name__`, so that stays the tool's own."""
    attributes = _identifiers([tool.name for tool in tools], taken)
    return {attributes[tool.name]: _method(tool, is_async) for tool in tools}


def _method(tool: ToolSpec, is_async: bool) -> Callable[..., Any]:
    schema = inlined(tool.input_schema or {})
    properties: Mapping[str, Any] = schema.get("properties") or {}
    required = [name for name in properties if name in (schema.get("required") or ())]
    order = required + [name for name in properties if name not in required]
    parameter_of = _identifiers(order, {"self"})
    argument_of = {parameter: name for name, parameter in parameter_of.items()}

    def arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Only what the model gave. Checking it is left to the environment, whose refusal says more."""
        if len(args) > len(order):
            raise TypeError(f"{tool.name} takes at most {len(order)} arguments")
        given = dict(zip(order, args, strict=False)) | {argument_of.get(k, k): v for k, v in kwargs.items()}
        return {
            name: value
            for name, value in given.items()
            if value is not None or name in required or takes_null(properties.get(name))
        }

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(tool.name, arguments(args, kwargs))

    async def call_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call_async(tool.name, arguments(args, kwargs))

    parameters = [
        Parameter(
            parameter_of[name],
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if name in required else _default(properties[name]),
            annotation=hint_of(properties[name]),
        )
        for name in order
    ]
    method = call_async if is_async else call
    method.__name__ = method.__qualname__ = tool.name
    summary = inspect.cleandoc(tool.description).strip() or f"Call the {tool.name} tool."
    method.__doc__ = _docstring(
        f"{summary}\n\n{rules_across_arguments(schema)}".strip(),
        {parameter_of[name]: description_of(properties[name]) for name in order},
    )
    method.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": str}
    receiver = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    vars(method)["__signature__"] = inspect.Signature([receiver, *parameters], return_annotation=str)
    return method


def _default(schema: Any) -> Any:
    return schema.get("default") if isinstance(schema, Mapping) else None


def _docstring(summary: str, descriptions: Mapping[str, str]) -> str:
    summary = _inert(summary)
    lines = [f"{name}: {_inert(' '.join(text.split())) or name}" for name, text in descriptions.items()]
    lines = [f"{line}." if _CHOICES_SUFFIX.search(line) else line for line in lines]  # or it is read as JSON
    return f"{summary}\n\nArgs:\n" + textwrap.indent("\n".join(lines), "    ") if lines else summary


def _inert(text: str) -> str:
    return _SECTION_HEADING.sub(lambda heading: heading[0].lower(), text)


def _identifiers(names: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """A distinct public Python name for each. Names that are fine as they are get first pick."""
    used, chosen = set(taken), {}
    for name in sorted(names, key=lambda name: _identifier(name) != name):
        identifier = _identifier(name)
        while identifier in used:
            identifier += "_"
        used.add(identifier)
        chosen[name] = identifier
    return chosen


def _identifier(name: str) -> str:
    plain = "".join(c if c.isalnum() and f"_{c}".isidentifier() else "_" for c in name).lstrip("_")
    if not plain.isidentifier():
        plain = f"n{plain}"
    return f"{plain}_" if keyword.iskeyword(plain) or plain.endswith(_SECTIONS) else plain
