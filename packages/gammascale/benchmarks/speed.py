"""A sweep beside a loop over its cells, on one thread.

    python benchmarks/speed.py

The loop is the authors' pattern: a module and an optimiser for each cell, and in each step a pass
of the twin and a read of the loss. The tuned loop computes the twin once for all cells, updates the
weights without an optimiser, and reads nothing. Every rate is stable, so the sweep gains nothing
from dropping diverged cells. Its time includes the drawing of batches, and the loops' times do not.
"""

import argparse
import copy
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from models import cnn
from torch.profiler import ProfilerActivity, profile

from offprints.gammascale import GammaScaled, Recipe, sweep
from offprints.gammascale._cli.demo import digits
from offprints.gammascale._cli.load import mlp
from offprints.gammascale._method.batches import Batches
from offprints.gammascale._method.config import decades
from offprints.shared.cli.report import Table, print_tables

GAMMAS = 0.5, 1.0, 2.0, 4.0
ROUNDS = 5  # The contenders take turns, and each gets its median.


def loop(build, batches, held_out, rates, *, tuned):
    twin = GammaScaled(build(), gamma=1, init="paper").module.requires_grad_(False)
    starts = [twin(inputs) for inputs, _ in batches] if tuned else None
    losses = []
    for gamma in GAMMAS:
        for lr in rates:
            model = GammaScaled(copy.deepcopy(twin).requires_grad_(), gamma=gamma, init="keep")
            model.init = "paper"
            net, optimizer = model.module, torch.optim.SGD(model.param_groups(lr))
            weight_rates = {
                w: group["lr"] for group in optimizer.param_groups for w in group["params"]
            }
            for step, (inputs, targets) in enumerate(batches):
                start = starts[step] if tuned else twin(inputs)
                output = (net(inputs) - start) / gamma
                loss = torch.nn.functional.mse_loss(output, targets) * 5  # Half the sum over 10.
                if tuned:
                    gradients = torch.autograd.grad(loss, list(weight_rates))
                    for (weight, rate), gradient in zip(
                        weight_rates.items(), gradients, strict=True
                    ):
                        weight.data.sub_(gradient, alpha=rate)
                    continue
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if np.isnan(loss.item()):
                    break
            with torch.no_grad():
                output = (net(held_out[0]) - twin(held_out[0])) / gamma
                losses.append(torch.nn.functional.mse_loss(output, held_out[1]).item() * 5)
    return losses


def contenders(build, data, recipe, cells):
    rates = np.geomspace(1e-3, 3e-2, cells // len(GAMMAS)).tolist()
    source, one_hot = Batches(data, recipe, 0), torch.eye(10)
    *batches, held_out = [(x, one_hot[y]) for x, y in (*source, source.held_out)]

    def ours():
        grid = {"gammas": GAMMAS, "learning_rates": rates, "seeds": [0], "resolution": None}
        return [cell.loss for cell in sweep(build, data, recipe=recipe, **grid).cells]

    looped = partial(loop, build, batches, held_out, rates)
    return partial(looped, tuned=False), partial(looped, tuned=True), ours


def timed(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def peak_mib(run):
    """The most that torch's tensors took at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return np.cumsum(changes).max() / 2**20


def row(name, build, data, batch_size, cells, steps):
    recipe = Recipe(steps=steps, batch_size=batch_size, noise=0.3, init="paper")
    short = contenders(build, data, replace(recipe, steps=2), cells)
    memory = f"{peak_mib(short[0]):.1f}, {peak_mib(short[2]):.1f}"  # This warms both up, too.
    runs = contenders(build, data, recipe, cells)
    rounds = [[timed(run) for run in runs] for _ in range(ROUNDS)]
    plain, tuned, ours = (losses for losses, _ in rounds[0])
    slow, quicker, fast = np.median(
        [[seconds for _, seconds in timings] for timings in rounds], axis=0
    )
    np.testing.assert_allclose(ours, plain, rtol=2e-3)
    np.testing.assert_allclose(ours, tuned, rtol=2e-3)
    times = (f"{seconds:.2f}" for seconds in (slow, quicker, fast))
    return (
        name,
        batch_size,
        cells,
        steps,
        *times,
        f"{slow / fast:.1f}, {quicker / fast:.1f}",
        memory,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-portrait", action="store_true", help="leave out the whole portrait")
    options = parser.parse_args()
    torch.set_num_threads(1)
    data, net = digits(), partial(mlp, 64, 10, depth=3, bias=False)
    rows = [
        row("MLP, width 32", partial(net, width=32), data, 16, 128, 300),
        row("MLP, width 64", partial(net, width=64), data, 32, 64, 300),
        row("MLP, width 256", partial(net, width=256), data, 64, 16, 300),
        row("MLP, width 2,560", partial(net, width=2560), data, 64, 4, 20),
        row("CNN, width 8", partial(cnn, 1, 8), (data[0].view(-1, 1, 8, 8), data[1]), 16, 32, 100),
    ]
    header = "model", "batch", "cells", "steps", "loop, s", "tuned, s", "sweep, s", "speed-ups"
    print_tables([Table([*header, "MiB: loop, sweep"], rows)])
    if not options.no_portrait:
        recipe = Recipe(noise=0.3, init="paper")
        grid = {"gammas": decades(1e-5, 1e5, 2), "learning_rates": decades(1e-12, 1e12, 2)}
        found, seconds = timed(lambda: sweep(partial(net, width=32), data, recipe=recipe, **grid))
        print(
            "A whole portrait at width 32, on the authors' 21 × 49 grid, bisected, with three "
            f"seeds: {len(found.cells):,} runs of {recipe.steps:,} steps in {seconds:.0f} s."
        )


if __name__ == "__main__":
    main()
