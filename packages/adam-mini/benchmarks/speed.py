"""The time and memory of one optimiser step on a CPU, in float32, with weight decay.

The peers are torch's AdamW, fused and as it comes, and the authors' package. The floor is a bare
loop that reads p, g and m and writes p and m, as any Adam-mini must. All take turns, step by step.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import torch
from adam_mini import Adam_mini
from torch.profiler import ProfilerActivity, profile
from transformers import LlamaConfig, LlamaForCausalLM

from offprints.adam_mini import AdamMini
from offprints.adam_mini._cli.demo import state_bytes
from offprints.shared.cli.report import Table, print_tables

# Width, MLP, layers, heads, key heads and tokens: SmolLM2-135M, and Qwen2.5-0.5B less its biases.
SHAPES = {"135M": (576, 1536, 30, 9, 3, 49152), "494M": (896, 4864, 24, 14, 2, 151936)}
SETTINGS = {"lr": 1e-3, "weight_decay": 0.1}
KERNEL, PLAIN, FLOOR = "ours, kernel", "ours, plain torch", "floor"
FUSED, DEFAULT, AUTHORS = "AdamW, fused", "AdamW, default", "authors' 1.1.1"


def llama(size):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), SHAPES[size], strict=True))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True))
    model.to_empty(device="cpu").tie_weights()
    return model


def authors(model):
    config = model.config
    sizes = {"dim": config.hidden_size, "n_heads": config.num_attention_heads}
    return Adam_mini(model.named_parameters(), **SETTINGS, **sizes, verbose=False)


def two_steps(model, optimizer):
    """Step twice from a fixed start, and return a sample of each parameter."""
    noise = torch.randn(2**20, generator=torch.Generator().manual_seed(0))
    for step in range(2):
        for p in model.parameters():
            if step == 0:
                p.data.fill_(0.02)
            p.grad = torch.empty_like(p) if p.grad is None else p.grad
            for piece in p.grad.view(-1).split(2**19):
                piece.copy_(noise[step * 2**19 :][: len(piece)])
        optimizer.step()
    return [p.detach().view(-1)[::997].clone() for p in model.parameters()]


@numba.njit(nogil=True, fastmath={"reassoc", "contract"})
def touch(p, g, m):
    for i in range(len(p)):
        momentum = m[i] + numba.float32(0.1) * (g[i] - m[i])
        m[i] = momentum
        p[i] -= numba.float32(1e-3) * momentum


def floor(optimizer):
    pieces = [
        [piece.numpy() for piece in trio]
        for p, state in optimizer.state.items()
        for trio in zip(
            *(t.detach().view(-1).split(2**21) for t in (p, p.grad, state["exp_avg"])), strict=True
        )
    ]

    def step():
        queue, threads = iter(pieces), torch.get_num_threads()

        def work():
            for trio in queue:
                touch(*trio)

        with ThreadPoolExecutor(threads) as pool:
            for _ in range(threads - 1):
                pool.submit(work)
            work()

    return step


def largest_temporary(step):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    return max(event.self_cpu_memory_usage for event in trace.events())


def contenders(model):
    """Each one's step and state. Twins share their state, to fit in memory."""
    optimizers = {AUTHORS: authors(model)}
    expected = two_steps(model, optimizers[AUTHORS])
    for name, backend in ((PLAIN, "torch"), (KERNEL, "numba")):
        optimizers[name] = AdamMini(model, **SETTINGS, backend=backend)
        torch.testing.assert_close(two_steps(model, optimizers[name]), expected, atol=1e-7, rtol=0)
        optimizers[PLAIN].state = optimizers[name].state
    optimizers[FUSED] = torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True)
    optimizers[DEFAULT] = torch.optim.AdamW(model.parameters(), **SETTINGS)
    optimizers[FUSED].step()
    optimizers[DEFAULT].state = optimizers[FUSED].state
    order = (KERNEL, PLAIN, FUSED, DEFAULT, AUTHORS)
    steps = {name: optimizers[name].step for name in order} | {FLOOR: floor(optimizers[KERNEL])}
    return steps, {name: state_bytes(optimizer) for name, optimizer in optimizers.items()}


def take_turns(steps, repeats):
    seconds = {name: [] for name in steps}
    for turn in range(repeats + 1):
        for name, step in steps.items():
            if name in (DEFAULT, AUTHORS) and turn % 4 and turn > 1:
                continue  # The slow ones need fewer turns.
            time.sleep(0.03)  # Torch's threads spin for a while after its last operation.
            start = time.perf_counter()
            step()
            if turn:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Quieten the profiler.
    for size in options.sizes:
        steps, states = contenders(llama(size))
        temporaries = {name: largest_temporary(steps[name]) for name in states}
        for threads in (1, 2):
            torch.set_num_threads(threads)
            seconds = take_turns(steps, options.repeats)
            median = {name: statistics.median(times) for name, times in seconds.items()}
            rows = [
                (
                    name,
                    f"{median[name] * 1e3:.0f} ({min(times) * 1e3:.0f}-{max(times) * 1e3:.0f})",
                    f"{median[FUSED] / median[name]:.2f}",
                    f"{median[AUTHORS] / median[name]:.1f}",
                    f"{states[name] / 1e6:.1f}" if name in states else "",
                    f"{temporaries[name] / 1e6:.1f}" if name in states else "",
                )
                for name, times in seconds.items()
            ]
            table = Table(
                (
                    "",
                    "ms (range)",
                    "× fused",
                    "× authors'",
                    "state, MB",
                    "largest temporary, MB",
                ),
                rows,
                title=f"{size} weights, {threads} thread(s). Ours and the authors' agree to 1e-7.",
                footer=f"The kernel takes {median[KERNEL] / median[FLOOR]:.2f} times the floor. "
                f"Its state is {states[KERNEL] / states[FUSED]:.2%} of AdamW's.\n",
            )
            print_tables([table])
            sys.stdout.flush()
        del steps


if __name__ == "__main__":
    main()
