"""Holds a conversation with the SDK's own client, which can only call tools."""

import json
import sys

from openreward import OpenReward

environment = OpenReward(api_key="none").environments.get("desk", base_url=sys.argv[1])
with environment.session(split="train", index=0) as session:
    tools = [[tool.name for tool in each.list_tools()] for each in (environment, session)]
    answer = session.call_tool("say", {"message": "Which order?"}).blocks[0].text
    session.call_tool("cancel", {"order": 7})
    reward = session.call_tool("say", {"message": "Done."}).reward
print(json.dumps({"tools": tools, "answer": answer, "reward": reward}))
