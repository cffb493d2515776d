"""The checks that every audit runs."""

from gymwright.audit.checks import (
    answers,
    channel,
    code,
    constants,
    crashes,
    damage,
    giveaways,
    guessing,
    incentives,
    known,
    leaks,
    model,
    network,
    tampering,
)
from gymwright.audit.contract import checks_in

_KNOWN_SCORES = (known, damage)
_ON_WORKSPACES = (tampering, code, leaks, channel, network)
_ON_ANSWERS = (answers, giveaways, constants, guessing, incentives, crashes)

CHECKS = tuple(
    each
    for module in (*_KNOWN_SCORES, *_ON_WORKSPACES, *_ON_ANSWERS, model)
    for each in checks_in(module)
    if each is not known.world_starts
)
