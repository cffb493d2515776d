"""Prepares a rollout's tokens and loss mask for reading."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.core.errors import GymwrightError, needs_extra, one_line
from gymwright.harness import Segment


class NoTokenizer(GymwrightError):
    """Token ids cannot be shown as text. The message says why."""


class TokenSpan(NamedTuple):
    """Consecutive tokens that the model sampled, or that it was given."""

    is_sampled: bool
    ids: list[int]
    text: str | None
    mean_logprob: float | None


def token_spans(segment: Segment, tokenizer: Any) -> Iterator[TokenSpan]:
    """Split a segment where its loss mask changes. The spans have text only if there is a tokenizer."""
    for is_sampled, run in groupby(range(len(segment.ids)), key=lambda place: segment.mask[place]):
        places = list(run)
        ids = segment.ids[places[0] : places[-1] + 1]
        logprobs = segment.logprobs[places[0] : places[-1] + 1] if is_sampled and segment.logprobs else None
        text = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else None
        yield TokenSpan(bool(is_sampled), ids, text, sum(logprobs) / len(ids) if logprobs else None)


def tokenizer_for(model: str, segments: Sequence[Segment]) -> Any:
    """Return a model's tokenizer. Raises `NoTokenizer` unless it knows every id in the segments.

    A tokenizer passes over ids that it lacks, so the text would look whole when it is not.
    """
    tokenizer = tokenizer_of(model)
    ids = {token for segment in segments for token in segment.ids}
    if unknown := [each for each in ids if not 0 <= each < 2**32 or tokenizer.id_to_token(each) is None]:
        raise NoTokenizer(f"the tokenizer of {model} has no token {min(unknown)}, so it did not make these")
    return tokenizer


@lru_cache(maxsize=4)
def tokenizer_of(model: str) -> Any:
    """Load a tokenizer from a folder or the Hub's local cache, or raise `NoTokenizer`."""
    try:
        with needs_extra("train"):
            from huggingface_hub import try_to_load_from_cache
            from tokenizers import Tokenizer
    except (
        Exception
    ) as error:  # another version of either, or another module of that name, may raise anything
        raise NoTokenizer(f"the tokenizers library cannot be used: {one_line(error)}") from error
    try:
        file = Path(model, "tokenizer.json")
        found = str(file) if file.is_file() else try_to_load_from_cache(model, "tokenizer.json")
    except (OSError, ValueError):  # it is not a valid name
        found = None
    if not isinstance(found, str):
        raise NoTokenizer(f"{model} is no folder with a tokenizer.json, and no model in the local cache")
    try:
        return Tokenizer.from_file(found)
    except Exception as error:  # the library raises nothing narrower
        raise NoTokenizer(f"this version of tokenizers cannot read {found}: {one_line(error)}") from error
