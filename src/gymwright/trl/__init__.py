"""Train on any Gym with TRL's GRPOTrainer. Importing this does not import TRL or torch."""

from gymwright.core.ledger import TooManyInvalid
from gymwright.trl.mix import Mix
from gymwright.trl.rewards import guarded
from gymwright.trl.spec import OpenRewardSpec

__all__ = ["Mix", "OpenRewardSpec", "TooManyInvalid", "guarded"]
