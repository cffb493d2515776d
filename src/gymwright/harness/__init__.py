"""Playing an episode with a model: our agent loop, or a command-line agent of your own."""

from gymwright.harness.command import CommandAgent, agent_for
from gymwright.harness.loop import Harness
from gymwright.harness.rollout import Agent, Rollout, Segment, Step
from gymwright.harness.settings import HarnessSettings

__all__ = ["Agent", "CommandAgent", "Harness", "HarnessSettings", "Rollout", "Segment", "Step", "agent_for"]
