"""A real transformers classifier, small enough to train here."""

import pytest

from gymwright import Invalid
from gymwright.grading.verifiers import RewardModel
from tests.support.grading import graded, score

WORDS = ["[UNK]", "[END]", "good", "bad", "say"]


def save_classifier(folder, labels, *, chat=False, head=True):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]", eos_token="[END]")
    if chat:
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=8, id2label=dict(enumerate(labels)), **sizes
    )
    model = BertForSequenceClassification(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        good, bad = model(torch.tensor([[4, 2], [4, 3]])).logits
        loss = torch.nn.functional.softplus(torch.stack([-good[-1], bad[-1], *good[:-1], *-bad[:-1]])).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    (model if head else model.bert).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("labels", "label", "chat"), [(["score"], None, True), (["no", "yes"], "yes", False)]
)
async def test_it_prefers_what_it_was_trained_to(tmp_path, labels, label, chat):
    model = RewardModel(save_classifier(tmp_path / "model", labels, chat=chat), label)
    assert await score(model, "bad", prompt="say") < 0.2 < 0.8 < await score(model, "good", prompt="say")
    assert await score(model, "", prompt="say") == await score(model, "good " * 9, prompt="say") == 0
    assert isinstance(await graded(model, "good", prompt="say " * 9), Invalid)


async def test_a_model_that_cannot_score_is_invalid(tmp_path):
    for model, said in [
        (RewardModel(save_classifier(tmp_path / "two", ["no", "yes"])), "has the labels no, yes"),
        (
            RewardModel(save_classifier(tmp_path / "base", ["score"], head=False)),
            "not a trained sequence classifier",
        ),
        (RewardModel(tmp_path), "cannot be loaded"),
    ]:
        assert said in (await graded(model, "good")).reason
