"""Errors, by whose fault they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from gymwright.core.outcome import Invalid


class ToolError(Exception):
    """The agent's mistake. Raise it in a tool to show the model this message; the episode goes on."""


class GymwrightError(Exception):
    """Something that a person must fix. The message says what and how, in one line."""


class DeclarationError(GymwrightError, TypeError):
    """An environment or tool is declared wrongly."""


class UnknownTask(GymwrightError, LookupError):
    """The Gym has no such split, or the split has no such index."""


class Unsupported(GymwrightError):
    """This Gym lacks an optional capability."""


class NotConnected(GymwrightError):
    """A Gym was used before it was connected."""

    def __init__(self) -> None:
        super().__init__("this Gym is not connected; use it inside `async with load(target) as gym:`")


class MissingExtra(GymwrightError, ImportError):
    """An optional dependency is not installed."""


class EnvironmentFailure(GymwrightError):
    """The environment, a grader or the model's server failed. In an episode this makes the outcome `Invalid`.

    `cause` is `reason` without any text that could give the answer away. `output` is what the grader printed.
    """

    def __init__(self, reason: str, cause: str = "", *, output: str = "") -> None:
        super().__init__(reason)
        self.invalid = Invalid(reason, cause, output=output)

    @staticmethod
    def of(invalid: Invalid) -> "EnvironmentFailure":
        """Return a failure that carries this outcome."""
        failure = EnvironmentFailure(invalid.reason)
        failure.invalid = invalid
        return failure


def one_line(error: object) -> str:
    """Return an error's message on one line."""
    return " ".join(str(error).split())


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed; install gymwright's {extra!r} extra "
            f'(in a checkout: pip install ".[{extra}]")'
        ) from error


def require_extra(extra: str, *modules: str) -> None:
    """Raise `MissingExtra` unless these modules are installed, without taking the time to import them."""
    with needs_extra(extra):
        for module in modules:
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)
