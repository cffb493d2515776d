"""Makes many tasks from one Python repository: from its history, and by planting bugs in it."""
