"""Reasoning reaches no verifier, by any way in."""

import pytest

from gymwright import (
    Environment,
    Gate,
    GroupCandidate,
    Item,
    Message,
    ReasoningBlock,
    Rubric,
    TextBlock,
    ToolOutput,
    load,
    terminal,
    tool,
)
from gymwright.grading.verifiers import Judge, Number, Pairwise, Pattern
from tests.support.judges import verdict

THOUGHT = "a private thought: 18"
REPLIES = [
    f"<think>{THOUGHT}</think>It is 7.",
    f"{THOUGHT}</think>\nIt is 7.",
    f"It is 7.<think>{THOUGHT}",
    f"<think>{THOUGHT}</think><think>{THOUGHT}</think>It is 7.",
    f"<THINKING>{THOUGHT}</THINKING>It is 7.",
    f"It is 7. <scratchpad>{THOUGHT}</scratchpad>",
    f"<|begin_of_thought|>{THOUGHT}<|end_of_thought|>It is 7.",
    f"[THINK]{THOUGHT}[/THINK]It is 7.",
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>It is 7.",
]
SEEN = []


def spy(submission):
    SEEN.append(repr([submission, vars(submission.environment)]))
    return 1


class Watched(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    @classmethod
    def rubric(cls, task):
        return Rubric(
            Gate("spy", spy),
            Item("judge", Judge("Good.", sees_actions=True, cache=False)),
            Item("unsaid", Pattern("private", absent=True)),
            Item("answer", Number(7)),
        )

    def get_messages(self):
        earlier = [ReasoningBlock(text=THOUGHT), TextBlock(text="Ready.")]
        return [
            Message(role="assistant", blocks=earlier),
            Message(role="user", blocks=[TextBlock(text="Go.")]),
        ]

    async def score_group(self, candidates):
        SEEN.append(repr(candidates))
        return await Pairwise("Better.").score(candidates)


class WithTerminal(Watched):
    @terminal
    @tool
    def answer(self, text: str) -> ToolOutput:
        self.text = text
        return ToolOutput.of("Noted.")


@pytest.fixture(autouse=True)
def nothing_private_was_seen(judge):
    SEEN.clear()
    yield
    assert "It is 7." in str(SEEN) and "It is 7." in judge.heard
    assert "private" not in str(SEEN) + judge.heard


@pytest.mark.parametrize("environment", [Watched, WithTerminal])
async def test_in_a_final_message(place, environment):
    async with load(place(environment)) as gym:
        for reply in REPLIES:
            async with gym.open("train", 0) as episode:
                assert (await episode.finish(reply)).reward == 1


async def test_in_a_call_to_the_terminal_tool(place):
    async with load(place(WithTerminal)) as gym, gym.open("train", 0) as episode:
        assert (await episode.call("answer", {"text": REPLIES[0]})).reward == 1


async def test_in_a_group(place, judge):
    judge.otherwise = verdict("tie")
    turns = [
        Message(role="assistant", blocks=[ReasoningBlock(text=THOUGHT), TextBlock(text="Seven.")]),
        Message(role="assistant", blocks=[TextBlock(text=REPLIES[0])], detail={"reasoning_content": THOUGHT}),
    ]
    async with load(place(Watched)) as gym, gym.open("train", 0) as episode:
        scores = await episode.score_group([GroupCandidate(messages=[turn]) for turn in turns])
    assert [score.reward for score in scores] == [0.5, 0.5]
