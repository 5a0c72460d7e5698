"""Time the example × layer table and the split by token, beside the ways they replace.

    python benchmarks/speed.py --data forget10.jsonl

The risk's gradient is given. "training pass" is a batch's forward and backward pass, as our trainer
makes it, with logits at the answers only. The ghost products skip padding in linear layers, so
that pass is timed with the same trick too. "loop" is the pass for one unpadded example at a time,
and its dot products, in float32 as one would write it. The sides take turns, and must agree before
a ratio is printed. Peak memory is measured in a forked process for each side.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time

import torch

from offprints.geffect import Objective
from offprints.geffect._method.bound_loss import RISK, BoundLoss, Reference
from offprints.geffect._method.encoding import Encoder, batches
from offprints.geffect._method.forward_mode import tangent_tokens
from offprints.geffect._method.ghost import ghost_table
from offprints.geffect._method.gradients import gradient, gradient_of
from offprints.geffect._method.layers import Layout
from offprints.geffect._method.padding import skipping_padding
from offprints.geffect._method.rows import read_rows
from offprints.geffect._method.teacher_forcing import run_batch, trainable
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device

GPU = torch.cuda.is_available()
GA = BoundLoss(Objective("ga"), Reference(None))


def sides_of(model, examples, slope, batch_size):
    layout, weights = Layout.of(model), trainable(model)
    groups = [batch for _, batch in batches(examples, batch_size)]

    def backward(batch):
        return gradient_of(GA.terms(run_batch(model, batch)).sum(), weights)

    def training_pass():
        for batch in groups:
            backward(batch)

    def unpadded_pass():
        head = model.get_output_embeddings()
        linear = [
            module
            for module in model.modules()
            if type(module) is torch.nn.Linear and module != head
        ]
        for batch in groups:
            with skipping_padding(linear, [len(example) - 1 for example in batch]):
                backward(batch)

    def loop():
        table = torch.zeros(len(examples), len(layout.names), device=model.device)
        for row, example in enumerate(example for batch in groups for example in batch):
            for name, part in backward([example]).items():
                table[row, layout.index[name]] += part.flatten() @ slope[name].flatten()
        return table.double().cpu()

    def ghost():
        return torch.cat(
            [ghost_table(model, GA, batch, [slope], layout)[..., 0] for batch in groups]
        )

    def forward_mode():
        found = torch.cat([tangent_tokens(model, [GA], batch, slope)[0] for batch in groups])
        lengths = [len(example.answer) for batch in groups for example in batch]
        return torch.stack([part.sum() for part in found.split(lengths)])

    passes = {"training pass": training_pass, "the same, skipping padding": unpadded_pass}
    return passes | {"loop": loop, "ghost": ghost, "by token": forward_mode}


def timed(side):
    began = time.perf_counter()
    found = side()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began, found


def extra_gib(side):
    """The most memory that a side needs beyond the model and the given gradient."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        side()
        return (torch.cuda.max_memory_allocated() - before) / 2**30

    def child():
        torch.set_num_threads(1)  # A forked process has no pool of threads.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        side()
        peak.value = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    context = multiprocessing.get_context("fork")
    peak, process = context.Value("d"), context.Process(target=child)
    process.start()
    process.join()
    return peak.value / 2 ** (30 if sys.platform == "darwin" else 20)


def compare(sides, repeats, memory):
    seconds, found = {name: [] for name in sides}, {}
    for _ in range(repeats):
        for name, side in sides.items():
            took, found[name] = timed(side)
            seconds[name].append(took)
    rows = []
    for name, times in seconds.items():
        error = ""
        if name in ("ghost", "by token"):
            expected = found["loop"] if name == "ghost" else found["loop"].sum(dim=1)
            error = ((found[name] - expected).abs().max() / expected.abs().max()).item()
            if not error < 1e-4:
                sys.exit(f"{name} differs from the loop by {error:.1e} of the largest value.")
        cost = [ours / theirs for ours, theirs in zip(times, seconds["training pass"], strict=True)]
        gain = [theirs / ours for ours, theirs in zip(times, seconds["loop"], strict=True)]
        ratios = [
            f"{statistics.median(r):.2f} ({min(r):.2f} to {max(r):.2f})" for r in (cost, gain)
        ]
        rows.append([name, f"{statistics.median(times):.1f}", *ratios, error and f"{error:.0e}"])
        rows[-1].append(memory.get(name, ""))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="rows with a question and an answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8, help="the first so many are used")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure peak memory too")
    options = parser.parse_args()
    lm.silence_logs()
    model = lm.load_causal_lm(options.model).to(choose_device())
    encoder = Encoder(model, lm.load_tokenizer(options.model), "plain")
    rows = read_rows(options.data, "data")
    examples, others = encoder.encode_rows(rows[: options.rows]), encoder.encode_rows(rows[-1:])
    slope = gradient(model, RISK, others, 1)[1]
    sides_of(model, others, slope, 1)["by token"]()  # Forward mode loads some code at first.

    sides = sides_of(model, examples, slope, options.batch_size)
    memory = {name: f"{extra_gib(side):.2f}" for name, side in sides.items() if options.memory}
    header = ["", "seconds", "× training pass", "× as fast as loop", "error", "extra GiB"]
    title = (
        f"{options.model}: {len(examples)} rows of {statistics.fmean(map(len, examples)):.0f} "
        f"tokens on average, in batches of {options.batch_size}, {torch.get_num_threads()} threads"
    )
    print_tables([Table(header, compare(sides, options.repeats, memory), title=title)])


if __name__ == "__main__":
    main()
