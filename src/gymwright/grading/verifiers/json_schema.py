"""JSON that fits a schema."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymwright.core.errors import DeclarationError
from gymwright.core.threads import run_alone
from gymwright.core.tools import nests_deeper
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark, Verifier
from gymwright.grading.verifiers.limited import TooSlow, pool

MAX_DEPTH = 64


@dataclass(frozen=True)
class JsonSchema(Verifier):
    """The text is one JSON value, perhaps in a code fence, that fits the schema. No `$ref` is fetched."""

    keeps_time = True

    schema: Mapping[str, Any]
    timeout: float = field(default=5, kw_only=True)
    """Seconds of processor time."""

    def __post_init__(self) -> None:
        import jsonschema  # slow to import

        try:
            jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator).check_schema(
                self.schema
            )
        except jsonschema.SchemaError as error:
            raise DeclarationError(
                f"the JSON schema is wrong at {error.json_path}: {error.message}"
            ) from None
        except (OverflowError, RecursionError) as error:
            raise DeclarationError(f"the JSON schema, or a pattern in it, is too large: {error}") from None

    async def check(self, submission: Submission) -> Mark:
        mark: Mark = await run_alone(self._read, submission.message)
        return mark

    def _read(self, text: str) -> Mark:
        try:
            problem = pool.run("misfit", self.timeout, [self.schema, lone_json(text)], [self.schema, None])
        except ValueError as error:
            return Mark(0, f"it is not JSON: {error}")
        except TooSlow as slow:
            return Mark(0, str(slow))
        return Mark(not problem, problem or "it fits the schema")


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
