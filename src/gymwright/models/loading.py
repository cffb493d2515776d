"""What to say when transformers cannot load a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gymwright.core.errors import GymwrightError


@contextmanager
def loading_model(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each format of weights has errors of its own
        remedy = (
            "the folder needs all that save_pretrained writes, of the model and of its tokenizer"
            if Path(name).is_dir()
            else "give --model a folder that holds one, or its name on the Hub"
        )
        first_line = str(error).strip().partition("\n")[0].rstrip(":. ")
        raise GymwrightError(f"cannot load the model {name}; {remedy} ({first_line})") from error
