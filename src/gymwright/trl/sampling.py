"""Sampling from a GRPOTrainer's own model or vLLM engine, for rollouts that the harness plays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.distributed import ranks
from gymwright.harness import Segment
from gymwright.harness.command import CONTEXT_GROWTH
from gymwright.models import Request, Tokens
from gymwright.models.batching import BatchSampler, SampleRequest
from gymwright.models.templated import Sample, Templated
from gymwright.utils.background import background

Candidates = list[list[int]]
"""For each token, the ids that `top_k`, `top_p` and `min_p` left it to be drawn from."""


def check_correction(trainer: Any) -> None:
    """Raise `GymwrightError` if TRL would compare vLLM's filtered log-probabilities with unfiltered ones.

    Each ratio would then be far below 1, and training would all but stop, with no sign of why.
    """
    if not (trainer.use_vllm and trainer.vllm_importance_sampling_correction):
        return
    engine = trainer.vllm_generation
    given = {
        name: engine.generation_kwargs.get(name, getattr(engine, name))
        for name in ("top_p", "top_k", "min_p")
    }
    is_filtered = given["top_p"] < 1 or (given["top_k"] or 0) > 0 or (given["min_p"] or 0) > 0
    if is_filtered and not (engine.return_sampling_mask and (given["top_k"] or 0) > 0):
        raise GymwrightError(
            "with top_p, top_k or min_p, the importance correction needs each token's candidates from vLLM, "
            "or training all but stops. Set top_k too, with vLLM 0.28 or newer and, for a server, "
            "--return-sampling-mask; or sample unfiltered; or set vllm_importance_sampling_correction=false"
        )


class TrainerSampler:
    """Answers the rollouts of one batch, with one call of the trainer's sampler for each round of turns."""

    def __init__(self, trainer: Any, rollouts: int) -> None:
        check_correction(trainer)
        self.batches, self._trainer = BatchSampler(rollouts), trainer
        self._drawn_from: dict[tuple[int, int], Candidates] = {}
        """Each turn's candidates, by its rollout and the hash of all the ids up to its end."""
        self._last_round: dict[int, Candidates] = {}

    def policy(self, rollout: int, *, limits_growth: bool) -> Templated:
        """Return the policy of the rollout with this number. An agent may limit its own context."""

        async def sample(prompt: Sequence[int], max_tokens: int) -> Tokens:
            ids, logprobs, candidates = list[int](), list[float](), Candidates()
            # A round may end before this turn does, if another rollout has fewer tokens left.
            while len(ids) < max_tokens and not (ids and ids[-1] in self._trainer.eos_token_ids):
                more = await self.batches.sample(rollout, [*prompt, *ids], max_tokens - len(ids))
                ids, logprobs = [*ids, *more.sampled], [*logprobs, *(more.logprobs or ())]
                candidates += self._last_round.pop(rollout, [])
                if not (self._trainer.use_vllm and more.sampled):
                    break
            if candidates:
                self._drawn_from[rollout, hash((*prompt, *ids))] = candidates
            return Tokens(prompt, ids, logprobs or None)

        return _TrainerPolicy(sample, self._trainer, limits_growth)

    def serve(self) -> None:
        """Generate until this rank's rollouts have ended. It blocks the thread that owns the model."""
        requests = background().run(self.batches.next_batch([]))
        while requests:
            limits = [each.max_tokens for each in requests]
            # vLLM takes one limit for all, and a server refuses one that any prompt has no room for.
            shared = _agree_on(min(limits) if self._trainer.use_vllm else 1)
            limit = shared if self._trainer.use_vllm else max(limits)
            requests = background().run(self.batches.next_batch(self._answer(requests, limit)))

    def wait_for_other_ranks(self) -> None:
        """Take part in generating, which may be a collective, until no rank has a turn left."""
        while limit := _agree_on(0):
            self._generate([] if self._trainer.use_vllm else [self._trainer.eos_token_ids[:1]], limit)

    def candidates(self, rollout: int, segment: Segment) -> Candidates | None:
        """Return the candidates of a segment's tokens, if vLLM gave them. A masked token has only itself."""
        if not self._drawn_from:
            return None
        candidates = [[token] for token in segment.ids]
        for start, end in segment.turns:
            candidates[start:end] = self._drawn_from[rollout, hash(tuple(segment.ids[:end]))]
        return candidates

    def _answer(self, requests: Sequence[SampleRequest], limit: int) -> list[tuple[SampleRequest, Tokens]]:
        sampled, logprobs, candidates = self._generate([list(each.prompt) for each in requests], limit)
        answers = []
        for number, request in enumerate(requests):
            most = request.max_tokens
            if candidates:
                self._last_round[request.rollout] = [list(each) for each in candidates[number][:most]]
            tokens = Tokens(request.prompt, sampled[number][:most], logprobs and logprobs[number][:most])
            answers.append((request, tokens))
        return answers

    def _generate(self, prompts: list[list[int]], max_tokens: int) -> tuple[Any, Any, Any]:
        """Return ids, log-probabilities and candidates, from the trainer's own settings and engine."""
        trainer = self._trainer
        owner = trainer.vllm_generation if trainer.use_vllm else trainer.generation_config
        generate = trainer._generate_single_turn
        # TRL 1.20 requires this argument, and 1.21 has none.
        fields: dict[str, Any] = (
            {"multimodal_fields": {}} if "multimodal_fields" in signature(generate).parameters else {}
        )
        with _setting(owner, "max_completion_length" if trainer.use_vllm else "max_new_tokens", max_tokens):
            return generate(prompts, None, num_generations=1, **fields)  # type: ignore[no-any-return]


def _agree_on(limit: int) -> int:
    """Return the lowest of the ranks' limits for this round, or 0 if no rank has a turn to sample."""
    return min(filter(None, ranks.gather(limit)), default=0)


@contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


class _TrainerPolicy(Templated):
    """The policy of one rollout. A context is full when it has grown by `max_completion_length`."""

    def __init__(self, sample: Sample, trainer: Any, limits_growth: bool) -> None:
        self._growth = trainer.args.max_completion_length if limits_growth else math.inf
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        settings = {
            "model": trainer.model.name_or_path,
            "temperature": trainer.args.temperature,
            "max_tokens": trainer.args.max_completion_length,
            CONTEXT_GROWTH: trainer.args.max_completion_length,
        }
        if window := getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None):
            settings["context_tokens"] = window
        super().__init__(sample, tokenizer, trainer.eos_token_ids, settings, **trainer.chat_template_kwargs)
        self._prompt_lengths: dict[str, int] = {}
        """The length of each kind of context before the model's first turn, by its first message."""

    def reply_limit(self, prompt: Sequence[int], request: Request) -> int:
        kind = request.messages[0].text
        if kind not in self._prompt_lengths or all(each.role != "assistant" for each in request.messages):
            self._prompt_lengths[kind] = len(prompt)
        end = min(self._prompt_lengths[kind] + self._growth, self.settings.get("context_tokens", math.inf))
        return int(min(self.settings["max_tokens"], end - len(prompt)))
