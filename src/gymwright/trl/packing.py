"""Gives TRL a rollout of several segments as one row, and shows the model each segment alone.

TRL takes one row for each prompt, and finds advantages, ratios and the loss by row. So a rollout's segments
go into its row end to end, and only the forward pass takes them apart. Each token then gets its
log-probability in the context that it was sampled in, and the rollout counts once in its group.

The same pass gets the candidates that vLLM drew each token from, which TRL drops for any `rollout_func`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gymwright.harness import Segment
from gymwright.trl.sampling import Candidates

_FORWARD = "_get_per_token_logps_and_entropies"


class _Span(NamedTuple):
    """The columns of a batch that hold one segment. Those from `scored` on need log-probabilities."""

    row: int
    start: int
    scored: int
    end: int
    candidates: Candidates | None = None
    """Those of the scored tokens."""


def pack(segments: Sequence[Segment]) -> Segment:
    """Return the segments end to end."""
    logprobs = [each.logprobs for each in segments if each.logprobs is not None]
    return Segment(
        ids=[token for each in segments for token in each.ids],
        mask=[flag for each in segments for flag in each.mask],
        logprobs=[value for each in logprobs for value in each] if len(logprobs) == len(segments) else None,
    )


class SegmentedForward:
    """Wraps a trainer's forward pass, so that it takes packed rows apart."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._layouts: dict[bool, dict[tuple[int, ...], list[_Span]]] = {}
        """The segments of each packed row, by its ids, since the trainer shuffles rows. A batch for training
        may still be in use after one for evaluation."""

    @classmethod
    def expect(cls, trainer: Any, rollouts: Sequence[Sequence[tuple[Segment, Candidates | None]]]) -> None:
        """Prepare a trainer for a batch whose rows are these rollouts' segments, packed."""
        if not isinstance(forward := getattr(trainer, _FORWARD), cls):
            setattr(trainer, _FORWARD, forward := cls(forward))
        layouts = forward._layouts[trainer.model.training] = {}
        for parts in rollouts:
            spans, ids = [], list[int]()
            for segment, candidates in parts:
                start, first = len(ids), segment.prompt_length
                ids += segment.ids
                spans.append(_Span(0, start, start + first, len(ids), candidates and candidates[first:]))
            layouts[tuple(ids)] = spans

    def __call__(
        self, model: Any, ids: Any, attention: Any, kept: int, batch_size: int | None = None, **options: Any
    ) -> tuple[Any, Any, Any]:
        """Return log-probabilities and entropies for the last `kept` columns, and any auxiliary loss."""
        import torch

        rows = [self._spans(row, ids[row], attention[row], kept) for row in range(len(ids))]
        if all(len(spans) == 1 and not spans[0].candidates for spans in rows):
            return self._forward(model, ids, attention, kept, batch_size=batch_size, **options)  # type: ignore[no-any-return]
        # As many passes as the trainer would make, since ranks that share weights make them together.
        size = batch_size or len(rows)
        chunks = [[span for spans in rows[n : n + size] for span in spans] for n in range(0, len(rows), size)]
        passes = [self._score(model, ids, spans, kept, options) for spans in chunks]
        logprobs, entropies, losses = zip(*passes, strict=True)
        return (
            torch.cat(logprobs),
            None if entropies[0] is None else torch.cat(entropies),
            None if losses[0] is None else torch.stack(losses).mean(),
        )

    def _spans(self, row: int, ids: Any, attention: Any, kept: int) -> list[_Span]:
        start, tokens = int(attention.argmax()), tuple(ids[attention.bool()].tolist())
        whole = [_Span(0, 0, len(ids) - kept - start, len(tokens))]
        layout = next((known[tokens] for known in self._layouts.values() if tokens in known), whole)
        return [_Span(row, start + s.start, start + s.scored, start + s.end, s.candidates) for s in layout]

    def _score(
        self, model: Any, ids: Any, spans: list[_Span], kept: int, options: Any
    ) -> tuple[Any, Any, Any]:
        """Run the segments as rows of their own, padded on the left, and return the results in place."""
        width, first_row = max(each.end - each.start for each in spans), spans[0].row
        longest = max(1, *(each.end - each.scored for each in spans))
        apart, attention = ids.new_zeros(len(spans), width), ids.new_zeros(len(spans), width)
        for number, (row, start, _, end, _) in enumerate(spans):
            apart[number, start - end :], attention[number, start - end :] = ids[row, start:end], 1
        if any(each.candidates for each in spans):
            options = {**options, "sampling_mask": _sampling_mask(spans, apart[:, -longest:])}
        logprobs, entropies, loss = self._forward(model, apart, attention, longest, **options)

        def packed(values: Any) -> Any:
            result, offset = values.new_zeros(spans[-1].row - first_row + 1, kept), ids.shape[1] - kept
            for number, (row, _, scored, end, _) in enumerate(spans):
                result[row - first_row, scored - offset : end - offset] = values[
                    number, longest - (end - scored) :
                ]
            return result

        return packed(logprobs), None if entropies is None else packed(entropies), loss


def _sampling_mask(spans: Sequence[_Span], scored: Any) -> Any:
    """Return the candidates of the scored ids, padded with -1. An id with none known has only itself."""
    width = max(len(each) for span in spans for each in span.candidates or ())
    mask = scored.new_full((*scored.shape, width), -1)
    mask[:, :, 0] = scored
    for number, span in enumerate(spans):
        if span.candidates:
            padded = [each + [-1] * (width - len(each)) for each in span.candidates]
            mask[number, -len(padded) :] = scored.new_tensor(padded)
    return mask
