"""One episode through the ors-sdk client."""

import json
import sys

from ors.client import ORS

with ORS(sys.argv[1]) as client:
    second = client.environment("second")
    with second.session(second.list_tasks("train")[2], secrets={"token": "abc"}) as session:
        prompt = session.get_prompt()[0].text
        intact = sum(session.call_tool("echo", {"text": t}).blocks[0].text == t for t in json.load(sys.stdin))
        reward = session.call_tool("echo", {"text": "train 2"}).reward
print(json.dumps({"prompt": prompt, "intact": intact, "reward": reward}))
