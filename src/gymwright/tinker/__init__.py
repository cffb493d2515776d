"""Training with Tinker, through tinker-cookbook's own loop."""

from gymwright.tinker.dataset import DatasetBuilder

__all__ = ["DatasetBuilder"]
