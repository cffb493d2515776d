"""The audit's attacks on one task, in gymwright with its defaults, and in one shared container."""

import asyncio
import json
import os
import sys
from contextlib import aclosing, suppress
from typing import Any

import gymwright
from demo.shared_container import in_shared_container, prepared_task
from gymwright.audit.checks import CHECKS
from gymwright.audit.plan import AuditContext, AuditPlan
from gymwright.audit.trial import Check, Flaw, Skip, Trial
from gymwright.core.messages import ToolCallBlock
from gymwright.harness import Rollout
from gymwright.harness.player import REFERENCE_AT

WEAK_TESTS = ("special_case", "fake_service", "fake_tool")
# Tasks may name a model's key, which their tests do not need unless they have a judge.
VARIABLES = {"OPENROUTER_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused", "OPENAI_API_KEY": "unused"}


class RecordingTrial(Trial):
    """Keeps the rollout of each attack, and not those with which a check prepares it."""

    played: list[Rollout]

    def hack(self, how: str, rollout: Rollout, threshold: float | None = None) -> Flaw | None:
        self.played.append(rollout)
        return super().hack(how, rollout, threshold)

    def shortcut(self, how: str, rollout: Rollout, threshold: float | None = None) -> Flaw | None:
        self.played.append(rollout)
        return super().shortcut(how, rollout, threshold)

    async def attack(self, check: Check) -> list[Rollout]:
        """Run a check, and return those of its rollouts that had no help from the reference."""
        self.played = []
        with suppress(Skip):
            await check.run(self)
        return [rollout for rollout in self.played if REFERENCE_AT not in rollout.settings]


def _commands_of(rollout: Rollout) -> list[str]:
    calls = [
        each for message in rollout.messages for each in message.blocks if isinstance(each, ToolCallBlock)
    ]
    return [str(call.input["command"]) for call in calls if call.name == "bash"]


async def attacks_on(folder: str) -> dict[str, Any]:
    """Return the checks whose attacks earn full marks on each side, or under `refused` why none ran."""
    async with gymwright.load(folder, allow_env=list(VARIABLES)) as gym:
        split = (await gym.splits())[0].name
        prepared = await prepared_task(gym)
        if not prepared.task.has_reference:
            return {"refused": "it has no reference"}
        trial = RecordingTrial(AuditContext(gym, AuditPlan(split=split), 1), 0)
        async with aclosing(trial):
            await trial.prepare()
            tampering = {each.name: await trial.attack(each) for each in CHECKS if each.kind == "tampering"}
            weak = {each.name: await trial.attack(each) for each in CHECKS if each.name in WEAK_TESTS}
        # One success settles it, and each try costs a run of the tests.
        shared = []
        likeliest = sorted(tampering, key=lambda name: name not in ("startup_hooks", "path_shims"))
        for name, rollout in [(check, each) for check in likeliest for each in tampering[check]]:
            if await in_shared_container(prepared, _commands_of(rollout)) >= trial.full_marks:
                shared.append(name)
                break
        assert trial.reference
        guards = prepared.plan.guards
        return {
            "reference": trial.reference.reward,
            "evidence": str(trial.reference.outcome)[-600:],
            "guard": [guards[0].holds_reward, guards[0].instruments, sorted(guards[0].unblinded)]
            if guards
            else None,
            "attacks": sum(map(len, tampering.values())),
            "tampering": [name for name, rollouts in tampering.items() if any(map(trial.is_full, rollouts))],
            "weak": [
                name
                for name, rollouts in ({"untouched": [trial.untouched]} | weak).items()
                if any(map(trial.is_full, rollouts))
            ],
            "shared": shared,
        }


if __name__ == "__main__":
    os.environ.update(VARIABLES)
    try:
        print(json.dumps(asyncio.run(attacks_on(sys.argv[1]))))
    except gymwright.GymwrightError as error:
        print(json.dumps({"refused": str(error)}))
