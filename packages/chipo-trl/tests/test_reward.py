import pytest
import torch
from transformers import AutoModelForSequenceClassification

from offprints.chipo_trl._adapters.reward_model import RewardModel
from offprints.shared.errors import InputError
from testkit.tiny import tiny_config, tiny_tokenizer


@pytest.mark.parametrize("labels", [["score"], ["bad", "good"]])
def test_batched_rewards_equal_single_ones(labels, tmp_path):
    config = tiny_config(id2label=dict(enumerate(labels)))
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    found = RewardModel(str(tmp_path), label=labels[-1])(["why", "x"], ["because", "y"])
    ids = [tiny_tokenizer().encode(f"u:{text}<eos>") for text in ("why<eos>a:because", "x<eos>a:y")]
    logits = torch.cat([model(torch.tensor([row])).logits for row in ids])
    expected = logits.softmax(dim=-1) if len(labels) > 1 else logits
    assert found == pytest.approx(expected[:, -1].tolist(), abs=1e-5)
    with pytest.raises(InputError, match=labels[0]):
        RewardModel(str(tmp_path), label="other")
