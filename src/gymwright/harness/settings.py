"""How a harness treats its model. A model should be trained under the settings that it will be used with."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from gymwright.core.errors import DeclarationError


class HarnessSettings(BaseModel, extra="forbid", frozen=True):
    system_prompt: str | None = None
    max_turns: PositiveInt = 100
    max_tokens: PositiveInt | None = None
    """Sampled, in the whole rollout."""
    max_seconds: PositiveFloat | None = None
    """Checked between turns, so that a model that never answers is breakage and not a spent budget."""
    max_output_characters: PositiveInt = 16_000
    """Of one tool's output. Its start and its end are kept."""
    compaction: Literal["summary", "trim", "off"] = "summary"
    """When the context is full: start again from the model's own summary, drop the older half, or stop."""
    context_tokens: PositiveInt | None = None
    """Count the context as full from here on, without waiting for the model to say so."""
    parallel_calls: bool = True
    """Without it, only a turn's first call is run."""
    on_text: Literal["finish", "nudge"] = "finish"
    """A turn with no call is the final message, or is answered with a reminder to call a tool."""
    images: bool = False
    """Whether the model is shown images, or placeholders."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            name, known = first["loc"][0], ", ".join(cls.model_fields)
            if first["type"] == "extra_forbidden":
                raise DeclarationError(f"the harness has no setting {name}; there is {known}") from None
            raise DeclarationError(f"the harness setting {name}: {first['msg']}") from None
