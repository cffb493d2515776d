"""JSON that fits a schema."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gymwright.core.errors import DeclarationError
from gymwright.core.tools import nests_deeper
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark
from gymwright.grading.verifiers.text import TextVerifier

MAX_DEPTH = 64


@dataclass(frozen=True)
class JsonSchema(TextVerifier):
    """The text is one JSON value, perhaps in a code fence, that fits the schema. No `$ref` is fetched."""

    schema: Mapping[str, Any]

    def __post_init__(self) -> None:
        _ = self._validator

    def read(self, submission: Submission) -> Mark:
        try:
            value = lone_json(submission.message)
        except ValueError as error:
            return Mark(0, f"it is not JSON: {error}")
        try:
            problem = next(iter(self._validator.iter_errors(value)), None)
        except OverflowError:
            return Mark(0, "it has a number that is too large")
        return (
            Mark(0, f"{problem.json_path}: {problem.message[:300]}")
            if problem
            else Mark(1, "it fits the schema")
        )

    @cached_property
    def _validator(self) -> Any:
        import jsonschema  # slow to import
        import referencing

        kind = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(self.schema)
        except jsonschema.SchemaError as error:
            raise DeclarationError(
                f"the JSON schema is wrong at {error.json_path}: {error.message}"
            ) from None
        return kind(self.schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER)


def lone_json(text: str) -> Any:
    """Raises `ValueError` for anything that readers could take in two ways, such as a key given twice."""
    text = text.strip()
    if (fence := re.match(r"```\w*\s", text)) and text.endswith("```"):
        text = text[fence.end() : -3]
    try:
        value = json.loads(text, object_pairs_hook=_object, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it nests too deep") from None
    if nests_deeper(value, MAX_DEPTH):
        raise ValueError("it nests too deep")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
