"""Build trainers on tiny models, and compare the weights that they end with."""

import dataclasses

import torch
from datasets import Dataset
from transformers import PrinterCallback

from .tiny import tiny_model, tiny_pairs, tiny_tokenizer


def checkpointing(config_class, enabled, **kwargs):
    """Activation checkpointing, under the name that this release of Transformers gives it."""
    names = {field.name for field in dataclasses.fields(config_class)}
    name = min(names & {"activation_checkpointing", "gradient_checkpointing"})
    return {name: enabled, f"{name}_kwargs": kwargs or None}


def build(trainer_class, config_class, model, folder, *, data=None, given=None, **options):
    """A trainer that takes three large SGD steps. `given` holds its other arguments."""
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.2,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,  # Clipping would hide a wrong scale.
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "pad_to_multiple_of": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **checkpointing(config_class, False),
        **options,
    }
    data = tiny_pairs() if data is None else data
    trainer = trainer_class(
        model,
        args=config_class(**settings),
        train_dataset=Dataset.from_list(data) if isinstance(data, list) else data,
        **{"processing_class": tiny_tokenizer(), **(given or {})},
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights(model):
    return {name: value.detach().cpu().clone() for name, value in model.named_parameters()}


def trained(trainer, **options):
    """Train, check that the weights moved by far more than any tolerance, and return them."""
    before = weights(trainer.model)
    trainer.train(**options)
    after = weights(trainer.model)
    assert max((after[name].float() - before[name].float()).abs().max() for name in after) > 2e-3
    return after


def assert_same(found, expected, atol=1e-5):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


def update(trainer_class, config_class, device, dtype, **options):
    """What training on a device adds to a tiny model's weights, as one vector."""
    place = {"use_cpu": device == "cpu", "bf16": dtype == "bfloat16", "learning_rate": 0.02}
    trainer = build(trainer_class, config_class, tiny_model(), "out", **place, **options)
    before, after = weights(trainer.model), trained(trainer)
    assert trainer.model.device.type == device
    return torch.cat([(after[name] - before[name]).flatten() for name in after])
