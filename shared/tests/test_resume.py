"""An interrupted `Trainer` goes on to the weights that it would have had."""

import signal

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from offprints.shared.errors import InputError
from offprints.shared.trainer import resume
from offprints.shared.trainer.resume import (
    checkpoints,
    last_checkpoint,
    remove_checkpoints,
    train_resumably,
)
from testkit.tiny import tiny_model
from testkit.training import assert_same, weights

ROWS = [{"input_ids": [3, n, 5], "labels": [3, n, 5]} for n in range(3, 11)]


class Steps(TrainerCallback):
    def __init__(self, signal_at=None, number=signal.SIGINT):
        self.seen, self.signal_at, self.number = [], signal_at, number

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(state.global_step + 1)
        if self.seen[-1] == self.signal_at:
            signal.raise_signal(self.number)


def train(folder, steps=None, **options):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, **options}
    arguments = TrainingArguments(folder, use_cpu=True, save_strategy="no", **settings)
    trainer = Trainer(tiny_model(), arguments, train_dataset=ROWS, callbacks=[steps or Steps()])
    train_resumably(trainer, "Training")
    return weights(trainer.model)


@pytest.mark.parametrize(
    ("step", "number"), [(2, signal.SIGINT), (1, signal.SIGTERM), (4, signal.SIGINT)]
)
def test_a_signal_saves_the_step_and_no_step_is_repeated(step, number, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt, match=f"from step {step}"):
        train(tmp_path / "run", Steps(step, number))
    assert signal.getsignal(number) is handler
    resumed = train(tmp_path / "run", steps := Steps())
    assert steps.seen == list(range(step + 1, 5))
    assert_same(resumed, train(tmp_path / "whole"))


def test_checkpoints_come_by_the_clock_and_a_half_written_one_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_SECONDS", -1)
    train(tmp_path)
    (tmp_path / "checkpoint-10").mkdir()
    (tmp_path / "checkpoint-notes").mkdir()
    assert [path.name[11:] for path in checkpoints(tmp_path)] == ["1", "2", "3", "10"]
    assert last_checkpoint(tmp_path) == tmp_path / "checkpoint-3"
    remove_checkpoints(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-notes"]


def test_weights_that_are_not_finite_are_an_error(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(tmp_path, learning_rate=torch.inf)
