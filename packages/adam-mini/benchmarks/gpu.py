"""The time of one optimiser step on a GPU, beside fused AdamW and the low-memory AdamWs.

Run it with `python -m testkit.gpu adam-mini`. A time is from the call until the card is idle, so
Python's share is in it. Each optimiser first takes one step with gradients of ±1, on which all
Adams agree: every weight must move by the learning rate. Torchao's 8-bit AdamW is left out, as it
compiles for longer than all of this runs.
"""

import copy
from importlib import import_module

import torch

from offprints.adam_mini import AdamMini
from offprints.adam_mini._cli.demo import state_bytes
from offprints.shared.errors import first_line
from testkit.gpu.models import random_model
from testkit.gpu.timing import comparison, median_seconds, release

RATE, REPEATS = 2**-6, 7
SETTINGS = {"lr": RATE, "weight_decay": 0.01}
SAMPLE = 4096  # The weights of each tensor that are checked.
DTYPES = {"toy": ["float32"], "1B": ["float32", "bfloat16"], "8B": ["bfloat16"]}


def flash(model):
    bits = None if model.dtype == torch.float32 else 24  # Its way to keep small updates.
    make = import_module("flashoptim").FlashAdamW
    return make(model.parameters(), **SETTINGS, master_weight_bits=bits)


PEERS = {
    "bitsandbytes' 8-bit AdamW": lambda model: import_module("bitsandbytes.optim").AdamW8bit(
        model.parameters(), **SETTINGS
    ),
    "FlashOptim": flash,
    "zipsr-adamw": lambda model: (
        import_module("zipsr_adamw").build_zipsr_adamw(model, **SETTINGS).optimizer
    ),
}


def samples(tensors):
    return [tensor.detach().view(-1)[:SAMPLE].float().clone() for tensor in tensors]


def time_step(model, optimizer):
    """Check the first step, and return a later one's seconds, and the state's bytes a weight."""
    parameters = list(model.parameters())
    for p in parameters:
        p.data.view(-1)[:SAMPLE] = 0.25
        p.grad.view(-1).normal_().sign_()
    signs = samples(p.grad for p in parameters)
    optimizer.step()
    moves = [(0.25 - p) * sign for p, sign in zip(samples(parameters), signs, strict=True)]
    found = torch.stack([move.mean() for move in moves])
    torch.testing.assert_close(found, torch.full_like(found, RATE), atol=0, rtol=0.05)
    for p in parameters:
        p.grad.normal_()
    return median_seconds(optimizer.step, REPEATS), bytes_a_weight(model, optimizer)


def bytes_a_weight(model, *optimizers):
    return round(sum(map(state_bytes, optimizers)) / model.num_parameters(), 3)


def compare_adams(model, size, dtype):
    adamw = time_step(model, torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True))
    for momentum in ("full", "int8"):
        release()
        case = f"{dtype}, {momentum} momentum"
        seconds, state = time_step(model, AdamMini(model, **SETTINGS, momentum=momentum))
        # The weights are read and written, and so is the momentum. The gradient is read.
        moved = 3 * model.dtype.itemsize + 2 * (1 if momentum == "int8" else model.dtype.itemsize)
        more = {"bytes_a_weight": state, "baseline_bytes_a_weight": adamw[1]}
        more["gb_a_second"] = round(moved * model.num_parameters() / seconds / 1e9)
        yield comparison(case, "fused AdamW", adamw[0], seconds, **more)
    for name in () if size == "toy" else PEERS:
        release()
        try:
            theirs, _ = time_step(model, PEERS[name](model))
        except Exception as error:
            yield {"case": case, "baseline": name, "unavailable": first_line(error)}
        else:
            yield comparison(case, name, theirs, seconds)


def compare_muons(model):
    """Ours in int8, beside torch's Muon for the hidden matrices and fused AdamW for the rest."""
    twin = copy.deepcopy(model)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        q.grad = p.grad.normal_()
    hidden = [p for p in twin.model.layers.parameters() if p.ndim == 2]
    rest = [p for name, p in twin.named_parameters() if p.ndim == 1 or ".layers." not in name]
    theirs = [
        torch.optim.Muon(hidden, **SETTINGS, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, **SETTINGS, fused=True),
    ]
    start = samples(hidden)
    ours = AdamMini(model, **SETTINGS, momentum="int8", hidden="muon")
    their_seconds = median_seconds(lambda: [optimizer.step() for optimizer in theirs], 3)
    seconds = median_seconds(ours.step, 3)
    found = samples(p for p in model.model.layers.parameters() if p.ndim == 2)
    for before, p, q in zip(start, found, samples(hidden), strict=True):
        assert (p - q).norm() < 0.1 * (q - before).norm(), "the two Muons disagree"
    more = {"bytes_a_weight": bytes_a_weight(model, ours)}
    more["baseline_bytes_a_weight"] = bytes_a_weight(model, *theirs)
    case = "float32, int8 momentum, Muon"
    return comparison(case, "torch's Muon with fused AdamW", their_seconds, seconds, **more)


def measure(size):
    for dtype in DTYPES[size]:
        model = random_model(size, getattr(torch, dtype))
        for p in model.parameters():
            p.grad = torch.empty_like(p)
        yield from compare_adams(model, size, dtype)
        if dtype == "float32":
            release()
            yield compare_muons(model)
        del model, p
        release()
