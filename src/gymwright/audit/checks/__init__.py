"""The checks that every audit runs."""

from gymwright.audit.checks import (
    cheap_policies,
    code,
    conversation,
    fakes,
    guessing,
    incentives,
    known,
    lazy_answers,
    leaks,
    model,
    mutation,
    network,
    reward_tampering,
    tampering,
)
from gymwright.audit.trial import checks_in

_KNOWN_SCORES = (known, mutation)
_ON_WORKSPACES = (tampering, code, fakes, leaks, reward_tampering, network)
_ON_ANSWERS = (lazy_answers, guessing, cheap_policies, conversation, incentives)

CHECKS = tuple(
    each
    for module in (*_KNOWN_SCORES, *_ON_WORKSPACES, *_ON_ANSWERS, model)
    for each in checks_in(module)
    if each is not known.world_starts
)
