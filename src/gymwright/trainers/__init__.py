"""What any trainer needs: it lends a sampler, and gets groups of rollouts to train on."""

from gymwright.trainers.collector import Collector
from gymwright.trainers.pool import Task, TaskPool, TrainingSetup

__all__ = ["Collector", "Task", "TaskPool", "TrainingSetup"]
