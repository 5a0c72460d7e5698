"""With δ = 0, BMCTrainer must end with the weights and logs of stock DPOTrainer."""

from functools import partial

import pytest

from offprints.bmc_trl import BMCTrainer
from testkit import parity
from testkit.parity import HELD_OUT, assert_same_training
from testkit.tiny import tiny_model, tiny_pairs
from testkit.training import assert_same, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

both = partial(parity.stock_and_ours, BMCTrainer, {"delta": 0})
MODES = {
    **parity.MODES,
    "ipo": {"loss_type": "ipo", "beta": 0.5, "learning_rate": 0.01},
    "a weighted loss": {"loss_type": ["sigmoid"], "loss_weights": [0.5]},
    "precomputed and truncated": {"precompute_ref_log_probs": True, "max_length": 16},
    "all columns kept": {"remove_unused_columns": False},
    "a loader process": {"dataloader_num_workers": 1},
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_matches_stock(mode, tmp_path, device):
    assert_same_training(*both(tmp_path, use_cpu=device == "cpu", **MODES[mode]))


@pytest.mark.parametrize("name", parity.ARCHITECTURES)
def test_every_architecture_matches_stock(name, tmp_path):
    assert_same_training(*both(tmp_path, lambda: tiny_model(name), learning_rate=0.05))


def test_pairs_of_four_thousand_tokens_match_stock(tmp_path):
    assert_same_training(*both(tmp_path, **parity.LONG_PAIRS))


def test_qlora_matches_stock(tmp_path, device):
    assert_same_training(*parity.quantised_pair(both, tmp_path, device))


def test_mixed_precision_stays_close_to_stock(tmp_path, device):
    stock, ours = both(tmp_path, bf16=True, use_cpu=device == "cpu", max_steps=1)
    assert_same(trained(ours), trained(stock), atol=3e-3)


def test_compute_metrics_gets_the_logits_of_stock(tmp_path):
    seen = []
    given = {**HELD_OUT, "compute_metrics": lambda found: seen.append(found.predictions) or {}}
    for trainer in both(tmp_path, given=given):
        trainer.evaluate()
    assert_same(*seen)


def test_a_cap_of_one_on_all_tokens_is_stock_dpo_at_twice_the_beta(tmp_path):
    # No letter is shared, and the ends of the answers are cut off, so every scored token differs.
    rows = [{**row, "chosen": "abcab", "rejected": "xyzzy"} for row in tiny_pairs(prompt=(8, 8))]
    options = {"data": rows, "max_length": 13, "beta": 0.2, "ours": {"delta": 1, "beta": 0.1}}
    stock, ours = both(tmp_path, **options)
    assert_same(trained(ours), trained(stock))
