"""Classic Verifiers environments of each kind. They are written to run on any release from 0.1.5 to 0.3."""

import json
import signal

import verifiers as vf
from datasets import Dataset
from openai import AsyncOpenAI

RETURNS_STATE = not hasattr(vf, "stop")


def rows(*answers):
    return Dataset.from_list(
        [{"question": f"Say {answer} in <answer> tags.", "answer": answer} for answer in answers]
    )


def said(completion):
    return [message["content"] or "" for message in completion if message["role"] == "assistant"]


def quiz(bonus, judge_url):
    parser = vf.XMLParser(["think", "answer"])

    def correct(completion, answer):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as Math-Verify does, which needs the main thread
        return float(parser.parse_answer(completion)) == float(answer)

    async def judged(completion):
        text = "".join(said(completion))
        if "outage" in text:
            raise ConnectionError("the answer is 4")
        if "appeal" in text:
            try:
                judge = AsyncOpenAI(base_url=judge_url, api_key="none", max_retries=0)
                await judge.chat.completions.create(model="judge", messages=[])
            except Exception:
                return 0
        return "secretly" in text

    def buggy(completion, info):
        return info["missing"] if parser.parse_answer(completion) == "13" else 0

    def broken_metric():
        raise OSError

    rubric = vf.Rubric([correct, judged, buggy, broken_metric], [1, bonus, 1, 0])
    return vf.SingleTurnEnv(
        dataset=rows("4", "13"), eval_dataset=rows("5"), system_prompt="Use <think>.", rubric=rubric
    )


def shop():
    def price(item: str, count: int = 1) -> int:
        """Give the price of an item."""
        if item == "fire":
            raise OSError("the answer is 6")
        if item == "gold":
            raise ValueError("Not for sale.")
        return {"nail": 3}[item] * (count + 0)

    def read_off(completion, answer):
        return any(message["role"] == "tool" and message["content"] == answer for message in completion)

    def turns(completion):
        return len(said(completion))

    return vf.ToolEnv(
        tools=[price],
        max_turns=4,
        dataset=rows("6"),
        eval_dataset=rows("3"),
        rubric=vf.Rubric([read_off, turns], [1, -0.125]),
    )


class Guessing(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        text = messages[-1]["content"].strip()
        if text == "crash":
            raise RuntimeError("the answer is 7")
        if text == "forget":
            messages[0]["content"] = "Something else."
        hint = "Pardon?" if text in ("", "forget") else "Higher." if int(text) < 7 else "Not higher."
        reply = [{"role": "user", "content": hint}]
        return (reply, state) if RETURNS_STATE else reply


def game():
    def found(completion, answer):
        return 1 if answer in said(completion) else -1 if len(said(completion)) == 3 else 0

    return Guessing(max_turns=3, dataset=rows("7"), rubric=vf.Rubric([found]))


def contest():
    def correct(completion, answer):
        return answer in said(completion)[0]

    def brevity(completions) -> list[float]:
        lengths = [len(json.dumps(said(completion))) for completion in completions]
        return [sum(length < other for other in lengths) / (len(lengths) - 1) for length in lengths]

    def polite(completions) -> list[float]:
        return ["please" in said(completion)[0] for completion in completions]

    return vf.SingleTurnEnv(dataset=rows("8"), rubric=vf.Rubric([correct, brevity, polite], [1, 0.5, 0.25]))


def load_environment(kind="all", bonus=0.5, judge_url=None):
    if kind == "all":
        group = vf.EnvGroup([store := shop(), quiz(bonus, judge_url), game()])
        if RETURNS_STATE:  # these releases offer the model only the group's own tools
            group.oai_tools = store.oai_tools
        return group
    if kind == "completion":
        prompts = Dataset.from_list([{"prompt": "Once"}])
        return vf.SingleTurnEnv(dataset=prompts, message_type="completion")
    return contest()
