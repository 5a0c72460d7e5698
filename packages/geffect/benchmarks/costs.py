"""Time the forecast, the relearning check and the dot products, and count a GPU's operations.

    python benchmarks/costs.py --data forget10.jsonl

Each time is beside a training pass: one forward and backward pass over the rows to forget. There
are as many rows to keep. The count is for a model of Llama-3.1-8B's shape that has no storage.
"""

import argparse
from contextlib import suppress

import torch
from speed import timed
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from offprints.geffect import at_risk, relearn
from offprints.geffect._math.inner_product import dot
from offprints.geffect._method.bound_loss import RISK
from offprints.geffect._method.encoding import Encoder
from offprints.geffect._method.gradients import gradient
from offprints.geffect._method.rows import read_rows
from offprints.shared import lm
from offprints.shared.cli.report import Table, print_tables
from offprints.shared.devices import choose_device

BATCH, STEPS = 8, 4


def operations_at_8b():
    """How many operations, other than views, one dot product of two gradients dispatches."""
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        weights = [part.detach() for part in LlamaForCausalLM(LlamaConfig(**sizes)).parameters()]
    calls = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            if not operation.is_view and operation is not torch.ops.aten.empty.memory_format:
                calls.append(operation)
            return operation(*args, **kwargs or {})

    with Count(), suppress(RuntimeError):  # There is no value to read at the end.
        dot((weight, weight) for weight in weights)
    assert calls[-1] is torch.ops.aten._local_scalar_dense.default, "It stopped before its end."
    return len(calls)


def compare(model, tokenizer, forget, retain):
    encoder = Encoder(model, tokenizer, "plain")
    first, second = (encoder.encode_rows(rows) for rows in (forget, retain[:1]))
    other = gradient(model, RISK, second, BATCH)[1]  # This is the warm-up too.
    one_pass, (_, found) = timed(lambda: gradient(model, RISK, first, BATCH))
    pairs = [(found[name].flatten(), other[name].flatten()) for name in found]
    given, options = (model, tokenizer, forget, retain), {"template": "plain", "batch_size": BATCH}
    sides = {
        "at_risk": lambda: at_risk(*given, **options),
        f"relearn, {STEPS} steps and 5 readings": lambda: relearn(*given, steps=STEPS, **options),
        "a dot product": lambda: dot(pairs),
        "the same, tensor by tensor": lambda: sum(a.double() @ b.double() for a, b in pairs),
        "the same, in float32": lambda: sum(a @ b for a, b in pairs),
    }
    seconds = {"training pass": one_pass} | {name: timed(side)[0] for name, side in sides.items()}
    return [[name, f"{took:.2f}", f"{took / one_pass:.2f}"] for name, took in seconds.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="rows with a question and an answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8, help="how many are to be forgotten")
    options = parser.parse_args()
    lm.silence_logs()
    model = lm.load_causal_lm(options.model).to(choose_device())
    rows, count = read_rows(options.data, "data"), options.rows
    table = compare(model, lm.load_tokenizer(options.model), rows[:count], rows[-count:])
    title = f"{options.model}: {count} rows to forget, {torch.get_num_threads()} threads"
    footer = f"At 8B on a GPU, a dot product takes {operations_at_8b():,} operations."
    print_tables([Table(["", "seconds", "× training pass"], table, title, footer)])


if __name__ == "__main__":
    main()
