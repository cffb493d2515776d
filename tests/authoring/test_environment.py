from __future__ import annotations

import asyncio
import sqlite3
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from gymwright import (
    Environment,
    Graded,
    GroupCandidate,
    GroupScore,
    ImageBlock,
    Invalid,
    Message,
    Split,
    TextBlock,
    ToolCall,
    ToolOutput,
    Toolset,
    Verdict,
    load,
    terminal,
    tool,
)
from tests.support.lab import ANSWER, EVENTS, GATE, Lab, until


async def test_plain_arguments_become_a_schema_and_are_validated(place):
    class Point(BaseModel):
        x: int

    class Plain(Lab):
        @tool(name="plot-point")
        def plot(
            self,
            at: Point,
            size: Annotated[int, Field(ge=1)] = 2,
            schema: Literal["dot", "cross"] = "dot",
            origin: str = Field("here", alias="from"),
        ) -> str:
            """Plot a point.

            Args:
                size: How large,
                    in pixels.

            Use it sparingly.
            """
            return f"{at.x} {size} {schema} {origin}"

    async with load(place(Plain)) as gym, gym.open("train", 0) as episode:
        [spec] = [spec for spec in episode.tools if spec.name == "plot-point"]
        assert spec.description == "Plot a point.\n\nUse it sparingly."
        assert spec.input_schema["required"] == ["at"]
        size = spec.input_schema["properties"]["size"]
        assert (size["description"], size["minimum"]) == ("How large, in pixels.", 1)
        assert (await episode.call("plot-point", {"at": {"x": "3"}})).text == "3 2 dot here"
        assert (await episode.call("plot-point", {"at": {"x": 3}, "from": "there"})).text == "3 2 dot there"
        assert "size: Input should be" in (await episode.call("plot-point", {"at": {"x": 3}, "size": 0})).text


async def test_indexed_tasks_are_never_listed(place):
    class Endless(Environment):
        @classmethod
        def list_splits(cls):
            return [Split(name="hard", type="test"), "extra"]

        @classmethod
        def num_tasks(cls, split):
            return 10**12

        @classmethod
        async def get_task(cls, split, index):
            return {"n": index}

        def get_prompt(self):
            return str(self.task_spec["n"])

        def grade(self, message):
            return True

    async with load(place(Endless)) as gym:
        assert [split.type for split in await gym.splits()] == ["test", "validation"]
        assert await gym.tasks("hard", -2) == [{"n": 10**12 - 2}, {"n": 10**12 - 1}]
        with pytest.raises(Exception, match="at most 1,000,000"):
            await gym.tasks("hard")
        async with gym.open("hard", 10**11) as episode:
            assert episode.messages[0].text == str(10**11)


async def test_tasks_are_listed_once_and_no_episode_can_change_them(place):
    class Careless(Lab):
        @classmethod
        def list_tasks(cls, split):
            EVENTS.append("listed")
            yield {"cards": [1, 2]}

        def get_prompt(self):
            return str(self.task_spec["cards"].pop())

    async with load(place(Careless)) as gym:
        for _ in range(2):
            async with gym.open("train", 0) as episode:
                assert episode.messages[0].text == "2"
    assert EVENTS.count("listed") == 1


async def test_secrets_and_the_seed_reach_a_constructor_that_passes_neither_on(place):
    class Ported(Lab):
        def __init__(self, task_spec, secrets):
            super().__init__(task_spec)
            self.seen = f"{secrets} {self.episode_seed}"

        def get_prompt(self):
            return f"{self.seen} {self.secrets['a']}"

    secrets = {"a": "é", "b": ("2", ["example.com"])}
    async with load(place(Ported)) as gym, gym.open("train", 0, seed=-5, secrets=secrets) as episode:
        assert episode.messages[0].text == "{'a': 'é', 'b': '2'} -5 é"


async def test_conversations_and_images_keep_their_form(place):
    picture = ImageBlock(data="aGk=", mimeType="image/png", detail={"zoom": 2})
    turns = [Message(role="system", blocks=[TextBlock(text="Look.")]), Message(role="user", blocks=[picture])]

    class Visual(Lab):
        async def get_messages(self):
            return turns

        @tool
        def look(self) -> ToolOutput:
            return ToolOutput(blocks=[TextBlock(text="a"), picture, TextBlock(text="b")])

    async with load(place(Visual)) as gym, gym.open("train", 0) as episode:
        output = await episode.call("look")
    assert episode.messages == turns
    assert (output.text, output.blocks[1]) == ("a\nb", picture)


async def test_a_task_tool_exists_only_in_its_tasks(place):
    class Varied(Lab):
        def list_task_tools(self):
            return ["hint"] if self.task_spec["id"] == "train-1" else []

        @tool(shared=False)
        def hint(self) -> str:
            return "psst"

    async with load(place(Varied)) as gym, gym.open("train", 0) as plain, gym.open("train", 1) as helped:
        listings = [(await gym.tools()).tools, plain.tools, helped.tools]
        assert ["hint" in [spec.name for spec in tools] for tools in listings] == [False, False, True]
        assert (await plain.call("hint")).is_error
        assert (await helped.call("hint")).text == "psst"


@pytest.mark.parametrize(("message", "reward"), [(ANSWER, 1), ("wrong", 0.25), (None, 0.25), ("x" * 99, 0)])
async def test_the_terminal_tool_is_hidden_and_gets_the_final_message_once(place, message, reward):
    class Quiz(Lab):
        @terminal
        @tool
        def answer(self, text: Annotated[str, Field(max_length=50)]) -> ToolOutput:
            EVENTS.append("answer")
            return ToolOutput.of("noted", reward=1 if text == ANSWER else 0.25)

    async with load(place(Quiz)) as gym, gym.open("train", 0) as episode:
        assert "answer" not in [spec.name for spec in episode.tools]
        assert (await episode.finish(message)).reward == reward
    assert EVENTS.count("answer") == (1 if reward else 0)


async def test_toolsets_are_made_after_setup_and_keep_state_for_one_episode(place):
    class Shell(Toolset):
        @tool
        def run(self, command: str) -> str:
            self.sandbox.append(command)
            return " ".join(self.sandbox)

    class Clock:
        @tool
        async def now(self) -> str:
            return "noon"

    class Equipped(Lab):
        toolsets = [Shell, Clock]

        def setup(self):
            self.sandbox = []

    async with load(place(Equipped)) as gym, gym.open("train", 0) as one, gym.open("train", 0) as two:
        await one.call("run", {"command": "a"})
        assert (await one.call("run", {"command": "b"})).text == "a b"
        assert (await two.call("run", {"command": "c"})).text == "c"
        assert (await two.call("now")).text == "noon"


async def test_sync_code_of_one_episode_stays_on_one_thread():
    class Database(Lab):
        def __init__(self, task_spec, secrets):
            self.db = sqlite3.connect(":memory:")

        def setup(self):
            self.db.execute("create table t (x)")

        @tool
        def add(self) -> str:
            return str(self.db.execute("insert into t values (1)").rowcount)

        def grade(self, message):
            return self.db.execute("select count(*) from t").fetchone()[0]

    async with load(Database) as gym, gym.open("train", 0) as episode:
        await episode.call("add")
        assert (await episode.finish()).reward == 1


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([1, GroupScore(reward=0.5)], [1, 0.5]), ([1], None), ([1, float("nan")], None), (None, None)],
)
async def test_group_scores_are_whole_or_invalid_and_leave_the_episode_alone(place, scores, expected):
    class Contest(Lab):
        def score_group(self, candidates):
            return scores

    async with load(place(Contest)) as gym, gym.open("train", 0) as episode:
        await episode.call("pay", {"reward": 1, "finished": True})
        given = await episode.score_group([GroupCandidate(messages=[])] * 2)
        assert (None if isinstance(given, Invalid) else [score.reward for score in given]) == expected
        assert (await episode.finish()).reward == 1


async def test_the_reference_sees_the_state_that_its_calls_leave(place):
    class Climb(Lab):
        height = 0

        def setup(self):
            self.reference = "a ported environment's own attribute"

        @tool
        def up(self) -> str:
            self.height += 1
            return "higher"

        def grade(self, message):
            return self.height == 3 and message == "top"

        async def reference(self):
            while self.height < 3:
                yield ToolCall(name="up")
            yield "top"

    async with load(place(Climb, author_key="k"), author_key="k") as gym, gym.open("train", 0) as episode:
        assert (await episode.play_reference()).reward == 1


async def test_a_ported_helper_or_tool_with_a_hooks_name_is_not_taken_for_the_hook(caplog):
    class Ported(Lab):
        def grade(self, answer, gold):
            return answer == gold

        @tool
        def reference(self, topic: str) -> str:
            return topic

    async with load(Ported) as gym, gym.open("train", 0) as episode:
        assert (await episode.call("reference", {"topic": "t"})).text == "t"
        assert not gym.info.has_reference and (await episode.finish()).floored
    assert "Ported.grade is not used" in caplog.text


async def test_verdicts_cross_the_wire_but_evidence_only_for_the_author(serve):
    class Judged(Lab):
        def grade(self, message):
            return Graded(0.5, [Verdict("right", 0.5, evidence=ANSWER)])

    url = serve(Judged, author_key="k")
    for key, evidence in ((None, ""), ("wrong", ""), ("k", ANSWER)):
        async with load(url, author_key=key) as gym, gym.open("train", 0) as episode:
            assert list((await episode.finish()).verdicts) == [Verdict("right", 0.5, evidence)]
            assert gym.info.has_reference == (key == "k")


def slow(text):
    EVENTS.append("validating")
    GATE.wait(60)
    return text


async def test_a_slow_validator_stalls_no_other_episode():
    class Picky(Lab):
        @tool
        async def check(self, text: Annotated[str, AfterValidator(slow)]) -> str:
            return text

    async with load(Picky) as gym, gym.open("train", 0) as one, gym.open("train", 0) as two:
        checking = asyncio.create_task(one.call("check", {"text": "a"}))
        await until(lambda: "validating" in EVENTS)
        assert (await two.call("echo", {"text": "b"})).text == "b" and not checking.done()
        GATE.set()
        assert (await checking).text == "a"


async def test_get_messages_may_build_on_the_default():
    class Briefed(Lab):
        async def get_messages(self):
            return [
                Message(role="system", blocks=[TextBlock(text="Be brief.")]),
                *await super().get_messages(),
            ]

    async with load(Briefed) as gym, gym.open("train", 0) as episode:
        assert [turn.text for turn in episode.messages] == ["Be brief.", "Task train-0"]
