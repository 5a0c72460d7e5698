"""On a CUDA device: the time of a step, and tokens a second within one budget of memory.

UNTESTED: this has not run on a GPU.

Weights are float32 under bfloat16 autocast. For throughput, each optimiser gets the largest batch
that fits the budget, so memory that it does not need for state becomes batch.
"""

import argparse
import gc
import statistics
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from offprints.adam_mini import AdamMini
from offprints.shared.cli.report import Table, print_tables

DEVICE = "cuda"
SETTINGS = {"lr": 1e-4, "weight_decay": 0.1}
OPTIMIZERS = {
    "AdamW, fused": lambda model: torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True),
    "ours, plain torch": lambda model: AdamMini(model, **SETTINGS, backend="torch"),
    "ours, Triton": lambda model: AdamMini(model, **SETTINGS, backend="triton"),
}


def build(config):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    return model


def median_seconds(action, repeats):
    seconds = []
    for _ in range(repeats + 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def training_step(model, optimizer, batch, length):
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()

    return step


def largest_batch(model, optimizer, length):
    """Double until a batch does not fit, and then bisect."""
    fits, too_large = 0, None
    while too_large is None or too_large - fits > 1:
        batch = max(1, 2 * fits) if too_large is None else (fits + too_large) // 2
        try:
            median_seconds(training_step(model, optimizer, batch, length), 1)
            fits = batch
        except torch.OutOfMemoryError:
            too_large = batch
        optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    return fits


def measure(make, config, length):
    """A sample of the weights after some steps, and the figures."""
    optimizer = make(model := build(config))
    step = median_seconds(optimizer.step, 20)
    sample = [p.detach().flatten()[::997].cpu().clone() for p in model.parameters()]
    if not (batch := largest_batch(model, optimizer, length)):
        return sample, (f"{step * 1e3:.2f}", "none fits", "")
    seconds = median_seconds(training_step(model, optimizer, batch, length), 10)
    return sample, (f"{step * 1e3:.2f}", batch, f"{batch * length / seconds:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for its config only")
    parser.add_argument("--gib", type=float, default=8, help="the budget of memory")
    parser.add_argument("--length", type=int, default=512, help="the tokens of a sequence")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    share = options.gib * 2**30 / torch.cuda.get_device_properties(0).total_memory
    if share > 1:
        sys.exit(f"--gib is {options.gib:g}, which is more than the device has.")
    torch.cuda.set_per_process_memory_fraction(share)

    config, samples, rows = AutoConfig.from_pretrained(options.model), [], []
    for name, make in OPTIMIZERS.items():
        sample, figures = measure(make, config, options.length)
        samples.append(sample)
        rows.append((name, *figures))
        gc.collect()
        torch.cuda.empty_cache()
    torch.testing.assert_close(*samples[1:], atol=1e-5, rtol=0)
    title = f"{options.model} in {options.gib:g} GiB of {torch.cuda.get_device_name()}"
    print_tables([Table(("", "ms a step", "largest batch", "tokens a second"), rows, title=title)])


if __name__ == "__main__":
    main()
