"""Rubrics, and what their verifiers see. The verifiers themselves are in `gymwright.grading.verifiers`."""

from gymwright.grading.rubric import Gate, Item, Rubric
from gymwright.grading.submission import Action, Submission
from gymwright.grading.verifier import Mark, Verifier

__all__ = ["Action", "Gate", "Item", "Mark", "Rubric", "Submission", "Verifier"]
