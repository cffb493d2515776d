"""Everything the openreward client can ask of a server, with the answers as JSON."""

import json
import sys

from openreward import OpenReward
from openreward.api.environments.types import GroupCandidate, Message, TextBlock

url, texts = sys.argv[1], json.load(sys.stdin)
environments = OpenReward(api_key="key").environments
first, essay = environments.get("any", base_url=url), environments.get("any", "essay", url)


def failure(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return [type(error).__name__, getattr(error, "reason", None)]


seen = {
    "splits": first.list_splits(),
    "count": first.num_tasks("train"),
    "tasks": [task.task_spec for task in first.list_tasks("test")],
    "last": first.get_task("train", -1).task_spec,
    "range": [task.task_spec for task in first.get_task_range("train", -3, 500)],
    "tools": sorted([vars(tool) for tool in first.list_tools()], key=str),
    "bad split": failure(first.num_tasks, "nope"),
}
with first.session(split="train", index=1, secrets={"token": ("abc", [])}) as session:
    seen["prompt"] = [vars(block) for block in session.get_prompt()]
    seen["task tools"] = sorted(tool.name for tool in session.list_tools())
    seen["intact"] = sum(session.call_tool("echo", {"text": text}).blocks[0].text == text for text in texts)
    seen["refusals"] = [failure(session.call_tool, "nope", {}), failure(session.call_tool, "echo", {})]
    outputs = [session.call_tool("hint"), session.call_tool("echo", {"text": "train 1"})]
    seen["outputs"] = [[o.blocks[0].text, o.metadata, o.reward, o.finished] for o in outputs]
    seen["after the end"] = failure(session.call_tool, "echo", {"text": "more"})
with first.session(first.get_task("test", 2)) as session:
    seen["by spec"] = session.get_prompt()[0].text
    seen["crash"] = failure(session.call_tool, "crash", {})
with essay.session(split="train", index=0) as session:
    seen["messages"] = [[turn.role, turn.blocks[0].text] for turn in session.get_messages()]
    seen["terminal"] = [vars(session.terminal_tool()), session.call_terminal_tool("brief").reward]
    group = [GroupCandidate([Message("assistant", [TextBlock(text)])]) for text in ("a", "abcd")]
    seen["scores"] = [score.reward for score in session.score_group(group)]
print(json.dumps(seen))
