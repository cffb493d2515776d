"""Small graders, each with one planted flaw, and a mended twin in which an audit should find nothing."""

from benchmarks.corpus import answers, held_out, leaks, runners, scores, tampering, tools
from benchmarks.corpus.pair import Pair, target_of

PAIRS: list[Pair] = [
    pair for theme in (scores, tampering, runners, leaks, answers, tools, held_out) for pair in theme.PAIRS
]

__all__ = ["PAIRS", "Pair", "target_of"]
