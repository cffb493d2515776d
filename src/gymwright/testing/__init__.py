"""Checks for authors of environments, of Gyms, of sandbox back ends and of trainers' adapters."""

from gymwright.testing.auditing import assert_passes_audit
from gymwright.testing.conformance import CHECKS, check_gym
from gymwright.testing.sandboxes import SANDBOX_CHECKS, check_backend
from gymwright.testing.trainers import TrainingRow, check_trainer

__all__ = [
    "CHECKS",
    "SANDBOX_CHECKS",
    "TrainingRow",
    "assert_passes_audit",
    "check_backend",
    "check_gym",
    "check_trainer",
]
