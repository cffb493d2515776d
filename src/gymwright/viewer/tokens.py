"""A segment's tokens in stretches that are trained on, or masked."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.core.errors import needs_extra
from gymwright.harness import Segment


class Stretch(NamedTuple):
    is_trained: bool
    ids: list[int]
    text: str | None
    mean_logprob: float | None


def stretches(segment: Segment, tokenizer: Any) -> Iterator[Stretch]:
    for is_trained, run in groupby(range(len(segment.ids)), key=lambda place: segment.mask[place]):
        places = list(run)
        ids = segment.ids[places[0] : places[-1] + 1]
        logprobs = segment.logprobs[places[0] : places[-1] + 1] if is_trained and segment.logprobs else None
        text = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else None
        yield Stretch(bool(is_trained), ids, text, sum(logprobs) / len(ids) if logprobs else None)


@lru_cache(maxsize=4)
def tokenizer_of(model: str) -> Any:
    """From a folder or the Hub's local cache; nothing is downloaded. None if it is in neither."""
    with needs_extra("train"):
        from huggingface_hub import try_to_load_from_cache
        from tokenizers import Tokenizer
    try:
        file = Path(model, "tokenizer.json")
        found = str(file) if file.is_file() else try_to_load_from_cache(model, "tokenizer.json")
        return Tokenizer.from_file(found) if isinstance(found, str) else None
    except Exception:  # the library raises nothing narrower for a damaged file
        return None
