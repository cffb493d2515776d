"""Checks for authors of Gyms and of sandbox back ends."""

from gymwright.testing.conformance import CHECKS, check_gym
from gymwright.testing.sandboxes import SANDBOX_CHECKS, check_backend

__all__ = ["CHECKS", "SANDBOX_CHECKS", "check_backend", "check_gym"]
