"""Gradients beside the paper's procedure, and beside the same batched with frozen weights.

No package offers this method, so both peers are written here. Each side runs in its own process.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F

from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.ted_thesaurus._adapters.gradient import output_gradients

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The tokens before the instruction and from it on, each output's tokens, and the outputs. These are
# the default prompts' lengths: in editing, the answer comes before the instruction.
CASES = {
    "editing": (45 + 48, 18, 48, 16),
    "steering": (24, 14, 48, 16),
    "editing, ten times as long": (45 + 480, 18, 480, 2),
}
ROUNDS = 3  # The sides take turns, and each gets its median.


def one_at_a_time(model, prompt, position, outputs):
    """The paper's: the weights get gradients, and every position gets logits."""
    for output in outputs:
        tokens = torch.tensor([prompt + output])
        embedded = model.get_input_embeddings()(tokens)
        embedded.retain_grad()
        logits = model(inputs_embeds=embedded, use_cache=False).logits[0, len(prompt) - 1 : -1]
        (-F.cross_entropy(logits, torch.tensor(output))).backward()
        model.zero_grad()
        yield embedded.grad[:, position]


def batched(model, prompt, position, outputs):
    """Frozen weights, one batch, and logits only where they are scored."""
    model.requires_grad_(False)
    tokens = torch.tensor([prompt + output[:-1] for output in outputs])
    embedded = model.get_input_embeddings()(tokens).requires_grad_()
    scored = torch.arange(len(prompt) - 1, tokens.shape[1])
    logits = model(inputs_embeds=embedded, logits_to_keep=scored, use_cache=False).logits
    loss = F.cross_entropy(logits.flatten(0, 1), torch.tensor(outputs).flatten())
    (-loss * len(outputs)).backward()
    yield embedded.grad[:, position]


def ours(model, prompt, position, outputs):
    return output_gradients(model, prompt, position, outputs, size=16)


def measure(side, before, rest, length, count):
    lm.silence_logs()
    model = lm.load_causal_lm(MODEL)
    generator = np.random.default_rng(0)  # The time does not depend on what the tokens are.
    prompt = generator.integers(100, 20000, before + rest).tolist()
    outputs = generator.integers(100, 20000, (count, length)).tolist()
    list(side(model, prompt[:8], 4, [outputs[0][:4]]))
    start = time.perf_counter()
    gradients = torch.cat(list(side(model, prompt, before, outputs))).numpy()
    seconds = (time.perf_counter() - start) / count
    return gradients, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def apart(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["offprints.shared.lm", "transformers.models.llama.modeling_llama"]
    )
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed")
    parser.parse_args()
    print(f"{MODEL}, float32, {torch.get_num_threads()} threads: time a gradient, and peak memory")
    for case, (*sizes, count) in CASES.items():
        few = count // 4 or 1  # One at a time, each costs the same.
        sides = {one_at_a_time: few, batched: count, ours: count}
        rounds = [
            {side: apart(side, *sizes, function) for side, function in sides.items()}
            for _ in range(ROUNDS)
        ]
        medians = {
            side: np.median([timings[side][1:] for timings in rounds], axis=0) for side in sides
        }
        rows = []
        for side, (seconds, memory) in medians.items():
            gradients = rounds[0][side][0]
            difference = rounds[0][ours][0][: len(gradients)] - gradients
            error = max(np.linalg.norm(difference, axis=1) / np.linalg.norm(gradients, axis=1))
            assert error < 1e-2, f"{case}: the gradients differ by {error:.1e}"
            ratios = [timings[side][1] / timings[ours][1] for timings in rounds]
            ratio = f"{seconds / medians[ours][0]:.2f} ({min(ratios):.1f} to {max(ratios):.1f})"
            rows.append([side.__name__, f"{seconds:.2f}", ratio, f"{memory:.1f}", f"{error:.0e}"])
        print_tables([Table([case, "seconds", "times ours", "GiB", "relative difference"], rows)])


if __name__ == "__main__":
    main()
