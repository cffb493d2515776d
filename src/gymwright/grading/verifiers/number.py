"""A number, within a tolerance."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from gymwright.core.errors import DeclarationError
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Mark, brief
from gymwright.grading.verifiers.arguments import NOT_NEGATIVE, check_fields
from gymwright.grading.verifiers.numerals import Offer, number_in, offered_numbers
from gymwright.grading.verifiers.text import TextVerifier

_FLOAT_NOISE = Fraction(1, 10**14)


@dataclass(frozen=True)
class Number(TextVerifier):
    """The final answer is this number, and no other is offered."""

    expected: int | float | Fraction | str
    tolerance: float = 0
    relative: float = 0
    """A tolerance as a share of the expected value. The wider of the two applies."""

    def __post_init__(self) -> None:
        check_fields(self, tolerance=NOT_NEGATIVE, relative=NOT_NEGATIVE)
        _ = self._value  # which raises if it is no number

    def read(self, submission: Submission) -> Mark:
        offers = offered_numbers(submission.message)
        shown = ", ".join(map(_shown, offers[:5]))
        if offers and all(map(self._is_close, offers)):
            return Mark(1, f"answered {shown}")
        said = "hedged between " if offers[1:] else "answered " if offers else "gave no number"
        return Mark(0, f"{said}{shown}; expected {self.expected}")

    @cached_property
    def _value(self) -> Fraction:
        if (value := number_in(str(self.expected))) is None:
            raise DeclarationError(f"Number expects a number, not {brief(self.expected)}")
        return value

    def _is_close(self, offer: Offer) -> bool:
        if isinstance(offer, str):
            return False
        noise = _FLOAT_NOISE if max(offer.denominator, self._value.denominator) > 1 else 0
        share = max(Fraction(str(self.relative)), noise)
        return abs(offer - self._value) <= max(Fraction(str(self.tolerance)), share * abs(self._value))


def _shown(offer: Offer) -> str:
    if isinstance(offer, str):
        return brief(offer)
    return str(float(offer)) if offer.denominator > 1 and abs(offer) < 10**15 else str(offer)[:40]
