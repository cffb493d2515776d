"""Checks for authors of environments, of Gyms and of sandbox back ends."""

from gymwright.testing.auditing import assert_passes_audit
from gymwright.testing.conformance import CHECKS, check_gym
from gymwright.testing.sandboxes import SANDBOX_CHECKS, check_backend

__all__ = ["CHECKS", "SANDBOX_CHECKS", "assert_passes_audit", "check_backend", "check_gym"]
