"""Playing many rollouts, keeping them, and learning from what was kept."""

from gymwright.runs.regrade import regrade
from gymwright.runs.runner import Evaluation, evaluate
from gymwright.runs.selection import TaskSelection
from gymwright.runs.signal import advantages, signal_of
from gymwright.runs.store import Store

__all__ = ["Evaluation", "Store", "TaskSelection", "advantages", "evaluate", "regrade", "signal_of"]
