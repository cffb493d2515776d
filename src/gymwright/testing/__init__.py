"""Checks for authors of Gyms."""

from gymwright.testing.conformance import CHECKS, check_gym

__all__ = ["CHECKS", "check_gym"]
