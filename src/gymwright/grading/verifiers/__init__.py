"""The verifiers that come with gymwright."""

from gymwright.grading.verifiers.actions import Argument, Consulted, Forbidden, InOrder
from gymwright.grading.verifiers.cases import Case, Cases
from gymwright.grading.verifiers.command import Command
from gymwright.grading.verifiers.equivalence import Math
from gymwright.grading.verifiers.files import File, Protected
from gymwright.grading.verifiers.json_schema import JsonSchema
from gymwright.grading.verifiers.judge import Judge
from gymwright.grading.verifiers.named_tests import Pytest
from gymwright.grading.verifiers.number import Number
from gymwright.grading.verifiers.pairwise import Pairwise
from gymwright.grading.verifiers.program_cases import Program, Run
from gymwright.grading.verifiers.reward_model import RewardModel
from gymwright.grading.verifiers.sql import OnlyChanged, Sql
from gymwright.grading.verifiers.text import Exact, Pattern, Text, Words

__all__ = [
    "Argument",
    "Case",
    "Cases",
    "Command",
    "Consulted",
    "Exact",
    "File",
    "Forbidden",
    "InOrder",
    "JsonSchema",
    "Judge",
    "Math",
    "Number",
    "OnlyChanged",
    "Pairwise",
    "Pattern",
    "Program",
    "Protected",
    "Pytest",
    "RewardModel",
    "Run",
    "Sql",
    "Text",
    "Words",
]
