"""Time whole steps of `train()`, for our trainers and for TRL's, each on its own defaults."""

import copy
import itertools
import math
import random
import statistics
import tempfile

import datasets
import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from .models import DEVICE, random_model, random_text, word_tokenizer
from .timing import comparison, now, peak_gib, release

WARM_UP = 3


class Steps(TrainerCallback):
    """When each step ended, and what was logged."""

    def __init__(self):
        self.ends, self.logs = [], []

    def on_train_begin(self, *_, **__):
        self.ends.append(now())

    def on_step_end(self, *_, **__):
        self.ends.append(now())

    def on_log(self, *_, logs, **__):
        self.logs.append(logs)

    @property
    def seconds(self):
        return [end - start for start, end in itertools.pairwise(self.ends)]


def train(trainer_class, config_class, size, rows, options, *, lora=False, dtype=None):
    """The steps of one run. LoRA goes on bfloat16 weights, and other weights are float32."""
    release()
    datasets.disable_progress_bars()
    model = random_model(size, dtype or (torch.bfloat16 if lora else torch.float32))
    given = {"processing_class": word_tokenizer(size), "callbacks": [steps := Steps()]}
    if lora:
        given["peft_config"] = LoraConfig(r=16, target_modules="all-linear")
    elif trainer_class is DPOTrainer:  # It would load one by name.
        given["ref_model"] = copy.deepcopy(model)
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_first_step": True}
    if DEVICE == "cpu":
        quiet |= {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        args = config_class(folder, **quiet, **options)
        data = datasets.Dataset.from_list(rows)
        trainer = trainer_class(model, args=args, train_dataset=data, **given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    steps.gib = peak_gib() if DEVICE == "cuda" else None
    return steps


def compare_steps(case, baseline, theirs, ours, *, same=("loss", "grad_norm")):
    """A row for two runs, which must have logged the same for their first step."""
    for name in same:
        expected, found = theirs.logs[0][name], ours.logs[0][name]
        assert math.isclose(found, expected, rel_tol=0.05), f"{case}: {name} {found}, {expected}"
    medians = [statistics.median(run.seconds[WARM_UP:]) for run in (theirs, ours)]
    return comparison(
        *(case, baseline, *medians),
        steps=len(ours.seconds),
        baseline_run_s=round(sum(theirs.seconds), 2),
        run_s=round(sum(ours.seconds), 2),
        baseline_gib=theirs.gib,
        gib=ours.gib,
    )


def random_pairs(size, count, *, prompt=60, answer=92):
    """Random words. The default lengths, and their spread, are those of GSM8K's pairs."""
    generator, rows = random.Random(0), []
    for _ in range(count):
        common = generator.gauss()  # The three lengths have a correlation of a half.
        lengths = {
            name: round(median * math.exp(spread * (common + generator.gauss()) / 2**0.5))
            for name, median, spread in [
                ("prompt", prompt, 0.34),
                ("chosen", answer, 0.42),
                ("rejected", answer, 0.42),
            ]
        }
        rows.append({name: random_text(size, n, generator) for name, n in lengths.items()})
    return rows


def pair_cases(size):
    """Name -> (pairs a step, steps, lengths, other options of `train`)."""
    if size == "toy":
        return {"2 pairs": (2, 4, {"prompt": 6, "answer": 6}, {})}
    if size == "8B":
        return {"8 pairs, LoRA": (8, 10, {}, {"lora": True})}
    return {
        "8 pairs": (8, 24, {}, {}),
        "1 pair": (1, 24, {}, {}),
        "32 pairs": (32, 10, {}, {}),
        "2 long pairs": (2, 10, {"prompt": 1500, "answer": 500}, {}),
        "8 pairs, LoRA": (8, 16, {}, {"lora": True}),
    }


def compare_pair_steps(trainer_class, as_dpo, size, cases):
    """`as_dpo` holds options that cost the same, and make the loss DPO's so that both can agree."""
    for case, (pairs, steps, lengths, how) in cases.items():
        rows = random_pairs(size, pairs * steps, **lengths)
        options = {"per_device_train_batch_size": pairs, "num_train_epochs": 1}
        options |= {"max_length": None} if lengths else {}
        theirs = train(DPOTrainer, DPOConfig, size, rows, options, **how)
        ours = train(trainer_class, trainer_class.config_class, size, rows, options | as_dpo, **how)
        yield compare_steps(case, "DPOTrainer", theirs, ours)
