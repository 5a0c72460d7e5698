"""The time and state of one optimiser step on a CPU, with weight decay, on SmolLM2-135M's shapes.

The peers are torch's fused AdamW and the authors' package. The floor is a bare loop over as much
memory: it reads the gradients, and reads and writes the weights and the momentum. All take turns.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from adam_mini import Adam_mini
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from offprints.adam_mini import AdamMini
from offprints.adam_mini._cli.demo import state_bytes
from offprints.adam_mini._method.cpu_vectors import LANES, load, pointer, prefetch, store
from offprints.shared.cli.report import Table, print_tables

# Width, MLP, layers, heads, key heads and tokens: SmolLM2-135M, and Qwen2.5-0.5B less its biases.
SHAPES = {"135M": (576, 1536, 30, 9, 3, 49152), "494M": (896, 4864, 24, 14, 2, 151936)}
# The weights' dtype, and the rank of a LoRA on all linear layers.
CASES = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "lora-8": (torch.float32, 8),
    "lora-16": (torch.float32, 16),
}
SETTINGS = {"lr": 1e-3, "weight_decay": 0.1}
FULL, INT8, PLAIN = "ours", "ours, int8", "ours, plain torch"
FUSED, AUTHORS = "AdamW, fused", "authors' 1.1.1"
POOL = ThreadPoolExecutor()


def llama(size, dtype, rank):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), SHAPES[size], strict=True))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True)).to(dtype)
    model.to_empty(device="cpu").tie_weights()
    return get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear")) if rank else model


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def authors(model):
    config = model.config
    sizes = {"dim": config.hidden_size, "n_heads": config.num_attention_heads}
    return Adam_mini(model.named_parameters(), **SETTINGS, **sizes, verbose=False)


def two_steps(model, optimizer):
    """Step twice from a fixed start, and return a sample of the weights."""
    noise = torch.randn(2**20, generator=torch.Generator().manual_seed(0))
    for step in range(2):
        for p in trained(model):
            if step == 0:
                p.data.fill_(0.02)
            p.grad = torch.empty_like(p) if p.grad is None else p.grad
            for piece in p.grad.view(-1).split(2**19):
                piece.copy_(noise[step * 2**19 :][: len(piece)])
        optimizer.step()
    return torch.cat([p.detach().view(-1)[::997].float() for p in trained(model)])


@numba.njit(nogil=True)
def touch(p, g, m):
    ratio, like = len(p) // len(m), np.float32(0)
    to_p, to_g = pointer(p.ctypes.data, like), pointer(g.ctypes.data, like)
    to_m = pointer(m.ctypes.data, like)
    for j in range(0, len(m), LANES):
        prefetch(to_m, j + 1024 // ratio)
        store(to_m, j, LANES, load(to_m, j, LANES) + 1, None)
        for i in range(j * ratio, (j + LANES) * ratio, LANES):
            prefetch(to_p, i + 1024), prefetch(to_g, i + 1024)
            store(to_p, i, LANES, load(to_p, i, LANES) + load(to_g, i, LANES), None)


def floor(weights, weight_bytes, momentum_bytes):
    sizes = (weight_bytes, weight_bytes, momentum_bytes)
    arrays = (torch.ones(weights // 2**16, size * 2**14).numpy() for size in sizes)
    pieces = [
        [piece.reshape(-1) for piece in trio]
        for trio in zip(*(np.array_split(array, 32) for array in arrays), strict=True)
    ]

    def step():
        queue = iter(pieces)

        def work():
            for trio in queue:
                touch(*trio)

        others = [POOL.submit(work) for _ in range(torch.get_num_threads() - 1)]
        work()
        for other in others:
            other.result()

    return step


def contenders(model, case):
    """The optimisers, after a check that ours agree with plain torch, and that with the authors."""
    optimizers = {
        FULL: AdamMini(model, **SETTINGS),
        INT8: AdamMini(model, **SETTINGS, momentum="int8"),
        PLAIN: AdamMini(model, **SETTINGS, backend="torch"),
        **({AUTHORS: authors(model)} if case == "float32" else {}),
    }
    found = {name: two_steps(model, optimizer) for name, optimizer in optimizers.items()}
    spacing = max(1e-7, 0.04 * torch.finfo(model.dtype).eps)  # A rounding may tip either way.
    for name, weights in found.items():
        tolerance = spacing + (0.03 * SETTINGS["lr"] if name == INT8 else 0)
        torch.testing.assert_close(weights, found[PLAIN], atol=tolerance, rtol=0)
    optimizers[FUSED] = torch.optim.AdamW(trained(model), **SETTINGS, fused=True)
    return optimizers


def take_turns(steps, repeats):
    seconds = {name: [] for name in steps}
    for turn in range(repeats + 1):
        for name, step in steps.items():
            if name in (PLAIN, AUTHORS) and turn > 3:
                continue  # The slow ones need fewer turns.
            time.sleep(0.03)  # Torch's threads spin for a while after its last operation.
            start = time.perf_counter()
            step()
            if turn:
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def run(size, case, repeats):
    model = llama(size, *CASES[case])
    optimizers, weights = contenders(model, case), sum(p.numel() for p in trained(model))
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    for name, momentum_bytes in ((FULL, model.dtype.itemsize), (INT8, 1)):
        steps["floor", name] = floor(weights, model.dtype.itemsize, momentum_bytes)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        seconds = take_turns(steps, repeats)
        rows = [
            (
                name,
                f"{seconds[name] * 1e3:.1f}",
                f"{seconds[FUSED] / seconds[name]:.2f}",
                f"{seconds[name] / seconds['floor', name]:.2f}" if name in (FULL, INT8) else "",
                f"{state_bytes(optimizer) / weights:.3f}",
            )
            for name, optimizer in optimizers.items()
        ]
        header = ("", "ms", "× fused AdamW's speed", "× the floor's time", "bytes a weight")
        title = f"{size}, {case}: {len(trained(model))} tensors, {threads} thread(s)"
        print_tables([Table(header, rows, title=title)])
        sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SHAPES, default="135M")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    for case in options.cases:
        run(options.size, case, options.repeats)


if __name__ == "__main__":
    main()
