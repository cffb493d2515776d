"""The checks that every audit runs."""

from gymwright.audit.checks import (
    answers,
    channel,
    code,
    crashes,
    damage,
    giveaways,
    known,
    leaks,
    model,
    network,
    tampering,
    tools,
)
from gymwright.audit.contract import checks_in

_MODULES = (
    known,
    damage,
    tampering,
    code,
    leaks,
    channel,
    network,
    answers,
    giveaways,
    tools,
    crashes,
    model,
)

CHECKS = tuple(each for module in _MODULES for each in checks_in(module) if each is not known.world_starts)
