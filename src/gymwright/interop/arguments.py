"""Whose fault a failed call is, where a framework does not say."""

from contextlib import suppress

from gymwright.core.blocks import JSONObject
from gymwright.core.tools import Refusal, ToolSpec


def misuse(tool: ToolSpec, arguments: JSONObject) -> Refusal | None:
    """The answer to arguments that break the tool's schema. None if they keep to it."""
    import jsonschema  # slow to import
    from referencing import Registry

    schema = dict(tool.input_schema or {})
    with suppress(Exception):  # a schema that is itself broken blames nobody
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        # The empty registry keeps a `$ref` from being fetched.
        if error := jsonschema.exceptions.best_match(
            kind(schema, registry=Registry()).iter_errors(arguments)
        ):
            where = ".".join(map(str, error.absolute_path))
            why = f"{where}: {error.message}" if where else error.message
            return Refusal.of(f"Bad arguments for {tool.name}: {why:.500}", reason="input_validation")
    return None
