"""Sampling for a harness from the trainer's own model, which may only be used on the trainer's thread."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, TypeVar

from gymwright.models import Request, Tokens
from gymwright.models.templated import Templated

T = TypeVar("T")


class Asked(NamedTuple):
    rollout: int
    prompt: Sequence[int]
    max_tokens: int
    answer: asyncio.Future[Tokens]


class Lockstep:
    """Rollouts wait here until every one that is still going does, and are then sampled as one batch."""

    def __init__(self, rollouts: int) -> None:
        self._going, self._waiting, self._changed = rollouts, list[Asked](), asyncio.Event()

    async def sample(self, rollout: int, prompt: Sequence[int], max_tokens: int) -> Tokens:
        asked = Asked(rollout, prompt, max_tokens, asyncio.get_running_loop().create_future())
        self._waiting.append(asked)
        self._changed.set()
        return await asked.answer

    async def counting(self, rollout: Awaitable[T]) -> T:
        try:
            return await rollout
        finally:
            self._going -= 1
            self._changed.set()

    async def next_batch(self, answered: Sequence[tuple[Asked, Tokens]]) -> list[Asked]:
        """Empty once every rollout has ended."""
        for asked, tokens in answered:
            if not asked.answer.done():
                asked.answer.set_result(tokens)
        while self._going and len(self._waiting) < self._going:
            self._changed.clear()
            await self._changed.wait()
        # A draw goes by its place in the batch, so the order of arrival would undo the trainer's seed.
        batch, self._waiting = sorted(self._waiting, key=lambda asked: asked.rollout), []
        return batch if self._going else []


class Seat(NamedTuple):
    """One rollout's sampler."""

    lockstep: Lockstep
    rollout: int

    async def sample(self, prompt: Sequence[int], max_tokens: int) -> Tokens:
        return await self.lockstep.sample(self.rollout, prompt, max_tokens)


class TrainersPolicy(Templated):
    """One rollout's. All its turns, with what lies between them, must fit in `max_completion_length`."""

    def __init__(self, seat: Seat, trainer: Any) -> None:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        args = trainer.args
        self._opening = 0
        """The length of the first prompt, which does not count."""
        settings = {
            "model": trainer.model.name_or_path,
            "temperature": args.temperature,
            "max_tokens": args.max_completion_length,
        }
        super().__init__(seat, tokenizer, trainer.eos_token_ids, settings, **trainer.chat_template_kwargs)

    def room(self, prompt: Sequence[int], request: Request) -> int:
        self._opening = self._opening or len(prompt)
        return int(self.settings["max_tokens"]) - (len(prompt) - self._opening)


def generate(trainer: Any, batch: Sequence[Asked]) -> list[tuple[Asked, Tokens]]:
    """By the trainer's own means, so with its settings, and with vLLM if it has that. Blocks."""
    prompts = [list(asked.prompt) for asked in batch]
    sampled, logprobs = _sample(trainer, prompts, max(asked.max_tokens for asked in batch))
    answered = []
    for number, asked in enumerate(batch):
        kept = slice(asked.max_tokens)
        tokens = Tokens(asked.prompt, sampled[number][kept], logprobs and logprobs[number][kept])
        answered.append((asked, tokens))
    return answered


def generate_nothing(trainer: Any) -> None:
    """Take part in the other ranks' turn. vLLM takes an empty batch, and Transformers needs a token."""
    _sample(trainer, [] if trainer.use_vllm else [trainer.eos_token_ids[:1]], 1)


def _sample(trainer: Any, prompts: list[list[int]], max_tokens: int) -> tuple[Any, Any]:
    config = None if trainer.use_vllm else trainer.generation_config
    longest = config and config.max_new_tokens
    try:
        if config:
            config.max_new_tokens = max_tokens
        sampled, logprobs, *_ = trainer._generate_single_turn(prompts, None, {}, 1)
    finally:
        if config:
            config.max_new_tokens = longest
    return sampled, logprobs
