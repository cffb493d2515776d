"""A transformers model in this process. Rollouts that wait for it together are sampled as one batch."""

import asyncio
from collections.abc import Sequence
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.formats.exchange import Tokens
from gymwright.models.templated import Templated, add_call_parser, loading_model, template_text
from gymwright.utils.concurrency import run_in_thread

with needs_extra("train"):
    import torch
    import transformers

MAX_BATCH = 32


def load_local(
    name: str, *, chat_template: str | None = None, temperature: float | None = None, max_tokens: int = 4096
) -> Templated:
    """Load a model from the Hub or a folder, which may hold LoRA adapters, and return it as a policy.

    It blocks. Raises `GymwrightError` if the model cannot be loaded, or has no chat template.
    """
    tokenizer = _tokenizer_of(name, chat_template)  # first, since the weights may take minutes
    device = torch.accelerator.current_accelerator(check_available=True)
    with loading_model(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if device else torch.float32
        )
    sampler = LocalSampler(
        model.to(device or "cpu").eval(), tokenizer, 1.0 if temperature is None else temperature
    )
    settings = {
        "model": name,
        "chat_template": chat_template,
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    context = getattr(model.config.get_text_config(), "max_position_embeddings", 2**20)
    return Templated(sampler.sample, tokenizer, sampler.ends, {**settings, "context_tokens": context})


def _tokenizer_of(name: str, chat_template: str | None) -> Any:
    with loading_model(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if chat_template:
        tokenizer.chat_template = template_text(chat_template)
    if not tokenizer.chat_template:
        raise GymwrightError(f"{name} has no chat template; pass --chat-template")
    add_call_parser(tokenizer, replace=bool(chat_template))
    return tokenizer


class LocalSampler:
    """Samples from a model, batching the requests that arrive together."""

    def __init__(self, model: Any, tokenizer: Any, temperature: float) -> None:
        own = model.generation_config.eos_token_id
        self.ends = sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})
        self._model, self._temperature = model, temperature
        self._waiting: list[tuple[Sequence[int], int, asyncio.Future[Tokens]]] = []
        self._working: asyncio.Task[None] | None = None

    async def sample(self, prompt: Sequence[int], max_tokens: int) -> Tokens:
        """Return at most `max_tokens` that continue the prompt."""
        future: asyncio.Future[Tokens] = asyncio.get_running_loop().create_future()
        self._waiting.append((prompt, max_tokens, future))
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(0.01)  # for the rest of a group to arrive
            batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
            prompts, limits, futures = zip(*batch, strict=True)
            try:
                results = await run_in_thread(self._generate, prompts, limits, futures)
            except Exception as error:
                results = [error] * len(batch)
            for future, result in zip(futures, results, strict=True):
                if future.done():  # its rollout was cancelled
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _generate(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        futures: Sequence[asyncio.Future[Tokens]],
    ) -> list[Tokens]:
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[self.ends[0]] * (width - len(p)) + list(p) for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        drawer = _TokenDrawer(self._temperature)

        def is_done(so_far: Any, *_: object, **__: object) -> Any:
            over = [
                so_far.shape[1] - width >= most or f.done() for most, f in zip(limits, futures, strict=True)
            ]
            return torch.tensor(over, device=device)

        rows = self._model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=max(limits),
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=self.ends,
            pad_token_id=self.ends[0],
            logits_processor=[drawer],
            stopping_criteria=[is_done],
        )[:, width:].tolist()
        results, all_logprobs = [], torch.stack(drawer.logprobs, 1)
        for prompt, limit, row, logprobs in zip(prompts, limits, rows, all_logprobs, strict=True):
            length = min(limit, next((n for n, token in enumerate(row, 1) if token in self.ends), len(row)))
            results.append(Tokens(prompt, row[:length], logprobs[:length].tolist()))
        return results


class _TokenDrawer:
    """A logits processor that draws each token itself, so as to keep only its log-probability."""

    def __init__(self, temperature: float) -> None:
        self.logprobs: list[Any] = []
        self._temperature = temperature

    def __call__(self, _: Any, scores: Any) -> Any:
        logprobs = (scores.float() / (self._temperature or 1)).log_softmax(-1)
        chosen = logprobs.exp().multinomial(1) if self._temperature else logprobs.argmax(-1, keepdim=True)
        self.logprobs.append(logprobs.gather(1, chosen)[:, 0].cpu())
        return torch.zeros_like(scores).scatter(1, chosen, 1.0)
