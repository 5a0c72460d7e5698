"""The base of the trainers and a `train` command's parts, on DPO's loss, beside TRL."""

import copy
import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from trl import DPOConfig, DPOTrainer

from offprints.shared.cli.training import TrainFlags, train_and_report
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.trainer.config import PairConfig
from offprints.shared.trainer.hardware import check_memory, machine_settings
from offprints.shared.trainer.pair_trainer import PairLoss, PairTrainer
from offprints.shared.trainer.setup import set_up
from offprints.shared.trainer.weights import drop_stale_forward, frozen_copy
from testkit.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from testkit.training import assert_same, build, trained

RESULT = Format("test/train", 1)


class PlainDPO(PairTrainer):
    config_class = PairConfig

    def pair_loss(self, policy, inputs):
        rewards = self.args.beta * self.logratios(policy, inputs)
        chosen, rejected = rewards.chunk(2)
        return PairLoss(-F.logsigmoid(chosen - rejected), rewards)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    Path("pairs.json").write_text(json.dumps(tiny_pairs()))


def setup_of(**flags):
    flags = {"model": "model", "data": "pairs.json", "out": "out", "max_steps": 2, **flags}
    return set_up(TrainFlags(**flags).recipe(PairConfig), package="test")


def test_weights_and_metrics_are_those_of_trl(tmp_path):
    ours = build(PlainDPO, PairConfig, tiny_model(), tmp_path)
    stock = build(DPOTrainer, DPOConfig, tiny_model(), tmp_path, given={"ref_model": tiny_model()})
    assert_same(trained(ours), trained(stock))
    names = ("loss", "rewards/margins", "rewards/accuracies", "logps/chosen", "entropy")
    found, expected = ([run.state.log_history[2][name] for name in names] for run in (ours, stock))
    assert found == pytest.approx(expected, abs=1e-4)


def test_an_option_that_cannot_be_honoured_is_refused(tmp_path):
    with pytest.raises(InputError, match="`use_weighting=True` is not supported"):
        PairConfig(tmp_path, use_weighting=True)


def test_a_copy_runs_its_own_weights_after_an_earlier_trainer_wrapped_the_original(tmp_path):
    model, ids = tiny_model(), torch.tensor([[3, 4]])
    build(PlainDPO, PairConfig, model, tmp_path, bf16=True, max_steps=1).train()
    drop_stale_forward(model)
    reference = frozen_copy(model)
    before = copy.deepcopy(reference(ids).logits)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert reference(ids).logits.equal(before)
    assert before.any()


def train(setup, draw=lambda *_: None):
    labels = {"rewards/margins": "margin"}
    train_and_report(PlainDPO, setup, RESULT, labels, draw, overwrite=False, as_json=False)


def test_a_run_is_trained_once_and_never_replaces_another(folder, capsys, monkeypatch):
    train(setup_of(), lambda history, path: path.write_text(str(history[0]["step"])))
    assert (
        Path("out/training.png").read_text(),
        RESULT.read(Path("out/result.json"))["steps"],
    ) == ("1", 2)
    assert "0.693" in (printed := capsys.readouterr().out)
    monkeypatch.setattr(PlainDPO, "pair_loss", None)
    train(setup_of())
    assert capsys.readouterr().out == printed
    with pytest.raises(InputError, match="holds another run"):
        train(setup_of(seed=1))
    with pytest.raises(InputError, match="holds another run"):
        train(dataclasses.replace(setup_of(), is_identified=False))


def test_a_second_run_in_the_folder_at_the_same_time_is_refused(folder):
    def start_another(*_):
        with pytest.raises(InputError, match="in use by another run"):
            train(setup_of(seed=1))
        Path("tried").touch()

    train(setup_of(), start_another)
    assert Path("tried").exists()


def test_a_runs_key_follows_a_stream_from_a_folder(folder):
    Path("a.yaml").write_text("dataset_streaming: true\n")
    Path("stream").mkdir()
    keys = set()
    for seed in (0, 1):
        Path("stream/train.jsonl").write_text("\n".join(map(json.dumps, tiny_pairs(seed=seed))))
        keys.add(setup_of(data="stream", config=Path("a.yaml")).key)
    assert len(keys) == 2


def test_a_runs_key_follows_its_rows_and_not_its_folder(folder):
    key = setup_of().key
    assert setup_of(out="elsewhere").key == key
    Path("pairs.json").write_text(json.dumps(tiny_pairs(seed=1)))
    assert setup_of().key != key


def test_a_runs_key_follows_the_models_bytes_and_not_their_time(folder):
    key, weights = setup_of().key, Path("model/model.safetensors")
    os.utime(weights, (0, 0))
    assert setup_of().key == key
    tiny_model(seed=1).save_pretrained("model")
    os.utime(weights, (0, 0))
    assert setup_of().key != key


def test_flags_override_the_configuration_file_and_a_typo_is_named(folder):
    Path("a.yaml").write_text("learning_rate: 5e-7\nbeta: 0.3\nseed: 1\n")
    settings = setup_of(config=Path("a.yaml"), seed=2).settings
    assert [settings[name] for name in ("learning_rate", "beta", "seed")] == [5e-7, 0.3, 2]
    Path("a.yaml").write_text("learning_rte: 1\n")
    with pytest.raises(InputError, match="Did you mean 'learning_rate'"):
        setup_of(config=Path("a.yaml"))


def test_lora_is_sized_without_gradients_moments_or_a_reference(folder):
    size = 4 * tiny_model().num_parameters()
    assert setup_of().policy.weight_bytes() == 5 * size
    assert setup_of(lora=2).policy.weight_bytes() == size
    with pytest.raises(InputError, match="--lora RANK"):
        check_memory("model", 2**50, {})


@pytest.mark.parametrize(("tokens", "recomputes"), [(100, False), (10**12, True)])
def test_activations_are_recomputed_only_where_memory_may_run_out(tokens, recomputes):
    settings = machine_settings({"use_cpu": True}, tiny_model(), tokens=tokens)
    assert [value for name, value in settings.items() if "checkpointing" in name] == [recomputes]
    assert not settings["bf16"]


def test_a_bad_row_is_named_by_its_place_or_dropped_on_request(folder):
    rows = tiny_pairs(3)
    rows[1]["rejected"] = " "
    Path("pairs.json").write_text(json.dumps(rows))
    with pytest.raises(InputError, match=r"pairs\.json, record 2: 'rejected' is empty"):
        setup_of()
    train = setup_of(drop_bad_rows=True, chat=True).train
    assert [row["prompt"][0]["content"] for row in train] == [rows[0]["prompt"], rows[2]["prompt"]]
