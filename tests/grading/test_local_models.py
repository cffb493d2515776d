"""What a user is told about a model in this process that cannot play."""

import pytest

from gymwright import GymwrightError, load
from gymwright.harness import Harness
from tests.support.sampling import rolling


async def test_a_template_that_drops_tools_is_refused_though_the_prompt_names_one():
    from tests.support.tiny import tiny_model

    _, tokenizer, _ = tiny_model(["hello"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    policy, _ = rolling(tokenizer, ["hello"], 0)
    async with load("example:echo") as gym:
        rollout = await Harness(policy).play(gym.open("train", 0))
    assert rollout.tools[0].name in rollout.prompt and "drops tools" in rollout.outcome.reason


def test_a_folder_with_broken_weights(tmp_path):
    from gymwright.models.local import load_local
    from tests.support.tiny import save_tiny_model

    save_tiny_model(tmp_path, ["hello"])
    (tmp_path / "model.safetensors").write_text("a pointer to a large file, in place of the file")
    with pytest.raises(GymwrightError, match=r"cannot load the model .*save_pretrained"):
        load_local(str(tmp_path))
