"""Time a training step of a trainer on pairs beside stock DPOTrainer, and compare peak memory.

A step is the reference's forward pass, the policy's forward and backward passes, gradient clipping
and fused AdamW. Both trainers take the same batches, each in a fresh process so that its peak
memory is its own, and must agree on the loss and gradient norm of every step.
"""

import argparse
import math
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import datasets
import torch
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.records import read_records
from offprints.shared.progress import note

COLUMNS = ("prompt", "chosen", "rejected")
GPU = torch.cuda.is_available()
trainer = None  # Each process's own.


def build(side, ours, model, rows, checkpointing, **more):
    lm.silence_logs()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", FutureWarning)
    options = {
        "output_dir": tempfile.gettempdir(),
        "use_cpu": not GPU,
        "bf16": GPU,
        "gradient_checkpointing": checkpointing,
        "max_length": None,
        "optim": "adamw_torch_fused",
        **more,
    }
    data = datasets.Dataset.from_list(rows)
    if side == "stock":
        trainer = DPOTrainer(model, args=DPOConfig(**options), train_dataset=data)
    else:
        trainer_class, as_dpo = ours
        config = trainer_class.config_class(**as_dpo, **options)
        trainer = trainer_class(model, args=config, train_dataset=data)
    if checkpointing:
        trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer.model.train()
    trainer.create_optimizer()
    return trainer


def start(*arguments):
    global trainer
    trainer = build(*arguments)


def step(indices):
    """Take a step; return its seconds, its loss and gradient norm, and the peak MiB so far."""
    began = time.perf_counter()
    batch = trainer.data_collator([trainer.train_dataset[index] for index in indices])
    with trainer.accelerator.autocast():
        loss = trainer.compute_loss(trainer.model, trainer._prepare_inputs(batch))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    answer = loss.item(), norm.item()
    seconds = time.perf_counter() - began

    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return seconds, *answer, (torch.cuda.max_memory_allocated() if GPU else resident) / 2**20


def measure(sides, ours, model, rows, size, checkpointing):
    """The steps of each side. Sides that are measured together take turns, batch by batch."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        for side, process in processes.items():
            process.submit(start, side, ours, model, rows, checkpointing).result()
        steps = {side: [] for side in sides}
        for first in range(0, len(rows), size):
            for side, process in processes.items():
                steps[side].append(process.submit(step, range(first, first + size)).result())
    return steps


def compare(name, ours, model, rows, size, batches, checkpointing=False):
    """One row of the table. The first batch only warms up."""
    rows = rows[: size * (batches + 1)]
    # Taking turns cancels changes in the machine's speed, but needs memory for both trainers.
    is_small = size <= 2 and not checkpointing
    steps = {}
    for sides in [("stock", "ours")] if is_small else [("stock",), ("ours",)]:
        steps |= measure(sides, ours, model, rows, size, checkpointing)

    for theirs, mine in zip(steps["stock"], steps["ours"], strict=True):
        for expected, found in zip(theirs[1:3], mine[1:3], strict=True):
            if not math.isclose(expected, found, rel_tol=0.1 if GPU else 2e-3):
                sys.exit(f"{name}: the loss and gradient norm are {mine[1:3]}, not {theirs[1:3]}.")
    slow, fast = ([seconds for seconds, *_ in steps[side][1:]] for side in ("stock", "ours"))
    their_peak, our_peak = (steps[side][-1][-1] for side in ("stock", "ours"))
    ratios = [theirs / mine for theirs, mine in zip(slow, fast, strict=True)]
    row = [name, size, batches, f"{statistics.mean(slow):.3g}", f"{statistics.mean(fast):.3g}"]
    row += [f"{sum(slow) / sum(fast):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
    row += [f"{their_peak:.0f}", f"{our_peak:.0f}"]
    note(" ".join(map(str, row)))
    return row


class StepClock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        if GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.began)


def whole_run(side, ours, model, rows, checkpointing):
    """Each step's seconds in three epochs of `train()`, and the mean loss."""
    options = {"num_train_epochs": 3, "save_strategy": "no", "disable_tqdm": True}
    trainer = build(side, ours, model, rows, checkpointing, dataloader_pin_memory=GPU, **options)
    trainer.add_callback(clock := StepClock())
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    return clock.seconds, loss


def print_epochs(trainer_class, as_dpo, rows, model):
    """Time whole runs on 16 pairs, 8 a step. Ours includes its trial of the fast path."""
    sides = {  # Name -> (the side, its `gradient_checkpointing`). None is the default.
        "ours": ("ours", None),
        "stock": ("stock", None),
        "stock, without checkpointing": ("stock", False),
    }
    runs = {}
    for name, (side, checkpointing) in sides.items():
        given = side, (trainer_class, as_dpo), model, rows[:16], checkpointing
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(whole_run, *given).result()
    (fast, found), table = runs["ours"], []
    for name, (seconds, loss) in runs.items():
        if not math.isclose(loss, found, rel_tol=0.1 if GPU else 2e-3):
            sys.exit(f"The mean loss is {found}, not {loss}.")
        parts = (slice(2), slice(2, None), slice(None))
        sums = [(sum(seconds[part]), sum(fast[part])) for part in parts]
        table.append([name, *(f"{theirs:.1f} s, {theirs / ours:.2f}" for theirs, ours in sums)])
    header = ["time, and its ratio to ours", "first epoch", "later epochs", "all three"]
    print_tables([Table(header, table, model)])


def print_budget(trainer_class, rows, model):
    """What `max_kl`'s checks cost at their default interval, from one check and a few steps."""
    options = {"max_kl": math.inf, "max_steps": 3, "save_strategy": "no", "disable_tqdm": True}
    trainer = build("ours", (trainer_class, {}), model, rows[:256], False, **options)
    trainer.add_callback(clock := StepClock())  # After the budget, so the last step has its check.
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    step, interval = clock.seconds[1], trainer._budget._interval
    check = clock.seconds[2] - step
    row = [f"{step:.3g}", f"{check:.3g}", interval, f"{check / (check + interval * step):.1%}"]
    print_tables([Table(["step s", "check s", "interval", "share of the run"], [row], model)])


def read_pairs(path, *, shuffle=True):
    records = read_records(path, required=COLUMNS)
    rows = [{name: record.fields[name] for name in COLUMNS} for record in records]
    if shuffle:
        random.Random(0).shuffle(rows)
    # A space keeps the last token of the prompt from merging with the first of the answer.
    return [
        {**row, "chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"} for row in rows
    ]


def lengthen(rows, times):
    """Join every `times` pairs into one."""
    groups = [rows[start : start + times] for start in range(0, len(rows), times)]
    return [{name: "\n".join(row[name] for row in group) for name in COLUMNS} for group in groups]


def parse(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="plain-text pairs: prompt, chosen, rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", help="run only these cases")
    return parser.parse_args()


def print_steps(trainer_class, as_dpo, cases, args):
    """Time each case: a name -> (rows, pairs a batch, timed batches, activation checkpointing).

    `as_dpo` holds the options that make the trainer plain DPO, so that the answers are comparable.
    """
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    names = [name for name in cases if name in (args.only or cases)]
    table = [compare(name, (trainer_class, as_dpo), args.model, *cases[name]) for name in names]
    header = ["case", "pairs", "batches", "stock s", "ours s", "ratio", "range"]
    if table:
        print_tables([Table([*header, "stock MiB", "ours MiB"], table, args.model)])
