"""The openreward client on a catalog name."""

import json

from openreward import OpenReward

environment = OpenReward().environments.get("Eigent/SETA", json.loads(input()))
environment.list_tools()
environment.num_tasks("train")
environment.get_task("train", 1)
required = environment.list_required_secrets()
secrets = {"OPENAI_API_KEY": "sk", "token": ("abc", ["example.com"])}
with environment.session(split="train", index=1, secrets=secrets) as session:
    session.get_messages()
    session.list_tools()
    reward = session.call_tool("echo", {"text": "train 1"}).reward
print(json.dumps([required, reward]))
