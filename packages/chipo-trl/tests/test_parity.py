"""With α = 0 and γ = 1, ChiPOTrainer must end with the weights and logs of stock DPOTrainer."""

from functools import partial

import pytest
from trl import DPOConfig, DPOTrainer

from offprints.chipo_trl import ChiPOConfig, ChiPOTrainer
from testkit import parity
from testkit.parity import HELD_OUT, assert_same_training
from testkit.tiny import tiny_model
from testkit.training import assert_same, build, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

both = partial(parity.stock_and_ours, ChiPOTrainer, {"alpha": 0})
MODES = {
    **parity.MODES,
    "robust loss": {"loss_type": "robust", "label_smoothing": 0.2},
    "two losses": {"loss_type": ["hinge", "sigmoid"], "loss_weights": [0.3, 0.7]},
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_matches_stock(mode, tmp_path, device):
    assert_same_training(*both(tmp_path, use_cpu=device == "cpu", **MODES[mode]))


@pytest.mark.parametrize("name", parity.ARCHITECTURES)
def test_every_architecture_matches_stock(name, tmp_path, caplog):
    assert_same_training(*both(tmp_path, lambda: tiny_model(name), learning_rate=0.05))
    assert caplog.text.count("falls back") == (name in ("gemma-short-window", "bloom"))


def test_noise_is_not_shared_between_answers(tmp_path, caplog):
    stock, ours = both(tmp_path, neftune_noise_alpha=1.0)
    assert_same_training(stock, ours)
    assert caplog.text.count("falls back") == 1


def test_pairs_of_four_thousand_tokens_match_stock(tmp_path):
    assert_same_training(*both(tmp_path, **parity.LONG_PAIRS))


def test_mixed_precision_stays_close_to_stock(tmp_path, caplog, device):
    stock, ours = both(tmp_path, bf16=True, use_cpu=device == "cpu", max_steps=1)
    assert_same(trained(ours), trained(stock), atol=3e-3)
    assert "falls back" not in caplog.text


def test_qlora_matches_stock(tmp_path, device):
    assert_same_training(*parity.quantised_pair(both, tmp_path, device))


def test_compute_metrics_gets_the_logits_of_stock(tmp_path):
    seen = []

    def compute_metrics(prediction):
        seen.append(prediction.predictions)
        return {"answer": 42}

    for trainer in both(tmp_path, given={**HELD_OUT, "compute_metrics": compute_metrics}):
        assert trainer.evaluate()["eval_answer"] == 42
    assert_same(*seen)


def test_a_model_given_by_name_matches_stock(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    stock = build(DPOTrainer, DPOConfig, str(tmp_path / "model"), tmp_path)
    ours = build(ChiPOTrainer, ChiPOConfig, str(tmp_path / "model"), tmp_path, alpha=0)
    assert_same_training(stock, ours)
