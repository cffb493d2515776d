from benchmarks import verifiers
from tests.support.grading import shared_data


async def test_gsm8k_verdicts_are_the_published_labels_and_every_hedge_fails():
    counts = await verifiers.gsm8k(shared_data("gsm8k"))
    assert counts["agree"] == counts["labels"] == 2640 and counts["fail"] == counts["hedges"] > 0


async def test_a_sample_of_humaneval(sandboxed):
    trials = await verifiers.humaneval(shared_data("humaneval"), every=16)
    assert {kind: {trial.reward for trial in each} for kind, each in trials.items()} == {
        "canonical": {1},
        **{kind: {0} for kind in verifiers.BODIES},
    }
