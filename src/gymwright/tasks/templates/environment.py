"""Add two numbers. Change the tasks, the prompt and the tool to make it yours."""

from collections.abc import Iterator

from gymwright import Environment, JSONObject, ToolCall, ToolOutput, tool


class Scaffold(Environment):
    @classmethod
    def list_splits(cls) -> list[str]:
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        firsts = range(10, 50) if split == "train" else range(50, 60)
        return [{"a": a, "b": b} for a in firsts for b in range(10, 20)]

    def get_prompt(self) -> str:
        return "What is {a} + {b}? Call the answer tool.".format(**self.task_spec)

    @tool
    def answer(self, total: int) -> ToolOutput:
        """Give your answer. You have one try."""
        right = total == self.task_spec["a"] + self.task_spec["b"]
        return ToolOutput.of("Noted.", reward=float(right), finished=True)

    def reference(self) -> Iterator[ToolCall]:
        """What earns full marks. Training plays it first, to check the grader."""
        yield ToolCall(name="answer", input={"total": self.task_spec["a"] + self.task_spec["b"]})
