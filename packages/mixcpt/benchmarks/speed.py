"""Time a full fine-tuning step of MixCPTTrainer beside stock SFTTrainer, and compare peak memory.

    python benchmarks/speed.py --data texts.jsonl

A step is all forward and backward passes, gradient clipping and fused AdamW. "swap" is our trainer
with the paper's loss, and "dense" that loss as it is usually written, on both models' full logits.
"by source" is our default, with one general row, and "alpha 1" has no teacher.
Each side has a process of its own, so that its peak memory is its own, and all must agree before
any ratio is printed. The rate is zero, so every step of every side sees the same weights.
"""

import argparse
import copy
import math
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import datasets
import torch
from trl import SFTConfig, SFTTrainer

from offprints.mixcpt import MixCPTConfig, MixCPTTrainer, mixcpt_loss
from offprints.mixcpt._math.chunked import LazyLogits, chunked_loss
from offprints.mixcpt._math.loss import Objective
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.io.records import read_records
from offprints.shared.progress import note

GPU = torch.cuda.is_available()
# Name -> (rows, their length, timed steps, the sides that fit in memory together and take turns).
CASES = {
    "mixed": (4, 256, 2, [["stock"], ["alpha 1"], ["by source"], ["swap"]]),
    "usual": (1, 1024, 4, [["stock", "swap", "cached"], ["dense"]]),
    "large": (2, 2048, 3, [["stock"], ["swap"], ["cached"], ["alpha 1"]]),
}
trainer = None  # Each process's own.


class DenseTrainer(SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:].flatten()
        with torch.no_grad():
            teacher = self.teacher(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
        student = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
        return mixcpt_loss(student, teacher, labels)


def batch_of(rows):
    examples = [{"input_ids": row} for row in rows]
    if getattr(trainer, "_by_source", False):
        examples[-1]["is_general"] = [True] * len(rows[-1])
    return trainer._prepare_inputs(trainer.data_collator(examples))


def start(side, name, rows, folder):
    """Build a trainer, warm it up on a few tokens, and fill its cache if it has one."""
    global trainer
    lm.silence_logs()
    datasets.disable_progress_bars()
    model = lm.load_causal_lm(name)
    options = {"use_cpu": not GPU, "bf16": GPU, "learning_rate": 0, "optim": "adamw_torch_fused"}
    options["max_length"] = len(rows[0])
    sources = ["domain"] * (len(rows) - 1) + ["general"]
    given = {"train_dataset": datasets.Dataset.from_dict({"input_ids": rows, "source": sources})}
    if side == "stock":
        trainer = SFTTrainer(model, SFTConfig(folder, **options), **given)
    elif side == "dense":
        teacher = copy.deepcopy(model)
        trainer = DenseTrainer(model, SFTConfig(folder, **options), **given)
        trainer.teacher = teacher.to(trainer.args.device)
    else:
        options |= {"by source": {}, "alpha 1": {"alpha": 1}}.get(side, {"swap": True})
        options |= {"teacher_cache": folder} if side == "cached" else {}
        trainer = MixCPTTrainer(model, MixCPTConfig(folder, **options), **given)
    trainer.model.train()  # Activation checkpointing is on only within `train()`.
    trainer.create_optimizer()
    step([rows[0][:8]])
    if side == "cached":
        inputs = batch_of(rows)
        with trainer.accelerator.autocast():
            trainer._teacher.logits(inputs, torch.arange(inputs.pop("labels").numel()))


def step(rows):
    began = time.perf_counter()
    with trainer.accelerator.autocast():
        loss = trainer.compute_loss(trainer.model, batch_of(rows))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    found = {"loss": loss.item(), "norm": norm.item(), "seconds": time.perf_counter() - began}
    logs = trainer._token_log.pop_means("train") if isinstance(trainer, MixCPTTrainer) else {}
    return {**logs, **found, "peak": peak_bytes()}


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return torch.cuda.max_memory_allocated() if GPU else resident


def fresh_process():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["offprints.mixcpt._adapters.trainer"])
    return ProcessPoolExecutor(1, context)


def check(name, found, expected):
    if not math.isclose(found, expected, rel_tol=0.05 if GPU else 1e-3):
        sys.exit(f"{name} is {found}, not {expected}.")


def compare_steps(model, ids, count, length, repeats, groups):
    rows = [ids[row * length : (row + 1) * length] for row in range(count)]
    steps = {side: [] for sides in groups for side in sides}
    for sides in groups:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            processes = {side: stack.enter_context(fresh_process()) for side in sides}
            for side, process in processes.items():
                process.submit(start, side, model, rows, folder).result()
            for _ in range(repeats):
                for side, process in processes.items():
                    steps[side].append(process.submit(step, rows).result())
                    note(f"{side}: {steps[side][-1]['seconds']:.1f} s")

    last = {side: taken[-1] for side, taken in steps.items()}
    for side in last.keys() & {"swap", "cached", "by source"}:
        check(f"{side}: the next-token loss", last[side]["ntp_loss"], last["stock"]["loss"])
    for side, twin in (("cached", "swap"), ("dense", "swap"), ("alpha 1", "stock")):
        for key in ("loss", "norm") if side in last else ():
            check(f"{side}: the {key}", last[side][key], last[twin][key])
    table = []
    for side, taken in steps.items():
        seconds, stock = ([step["seconds"] for step in part] for part in (taken, steps["stock"]))
        ratios = [mine / theirs for mine, theirs in zip(seconds, stock, strict=True)]
        table.append(
            [
                side,
                f"{statistics.mean(seconds):.1f}",
                f"{sum(seconds) / sum(stock):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{last[side]['peak'] / 2**30:.1f}",
            ]
        )
    header = ["", "seconds", "times stock", "range", "peak GiB"]
    print_tables(
        [Table(header, table, title=f"{model}: {count} × {length} tokens, steps: {repeats}")]
    )


def loss_memory(is_chunked, tokens, vocabulary, width):
    """The loss, and the MiB that it and its backward pass add to the states and the heads."""
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        states, teacher_states = (torch.randn(tokens, width).mul_(0.1) for _ in range(2))
        head, teacher_head = (torch.randn(vocabulary, width) for _ in range(2))
        labels = torch.randint(vocabulary, (tokens,))
    student = LazyLogits(states.requires_grad_(), head.requires_grad_())
    before = peak_bytes()
    if is_chunked:
        teacher = LazyLogits(teacher_states, teacher_head)
        loss = chunked_loss(student, teacher, labels, Objective())[0] / tokens
    else:
        loss = mixcpt_loss(states @ head.T, teacher_states @ teacher_head.T, labels)
    loss.backward()
    return loss.item(), (peak_bytes() - before) / 2**20


def compare_memory(model):
    config, table = lm.Checkpoint(model, package="mixcpt").config, []
    for tokens, sides in ((1024, (True, False)), (4096, (True, False)), (10240, (True,))):
        found = []
        for is_chunked in sides:
            with fresh_process() as process:
                sizes = tokens, config.vocab_size, config.hidden_size
                found.append(process.submit(loss_memory, is_chunked, *sizes).result())
        check("the chunked loss", found[0][0], found[-1][0])
        table.append([tokens, *(f"{added:.0f}" for _, added in found)])
    print_tables(
        [Table(["tokens", "chunked", "dense"], table, title="MiB for the loss and its gradients")]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="documents, in a column `text`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=[*CASES, "memory"], default=[*CASES, "memory"])
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    lm.silence_logs()
    texts = (record.fields["text"] for record in read_records(args.data, required=["text"])[:999])
    ids = lm.load_tokenizer(args.model).encode("\n".join(texts))
    if len(ids) < 4096:
        sys.exit(f"{args.data} has {len(ids)} tokens, and 4,096 are needed.")
    for name in args.only:
        compare_steps(args.model, ids, *CASES[name]) if name in CASES else compare_memory(
            args.model
        )


if __name__ == "__main__":
    main()
