"""Try the hooks on a model before trusting them.

Every block is given the same few random positions, and each head's output is watched. Nothing asks
for attention patterns, so the model is checked with the attention kernel that it really uses.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.torch_utils import eval_mode

from ._anatomy import Anatomy, Layout, find_anatomy, replace_input, scaling

# What a model raises when a tensor is not as it expects.
MISFITS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError)

# Rows of the trial, as indices of four vectors. The first three start with each vector of the
# first, and so show its values. The last differs from the first only at its end.
_ROWS = [[0, 1, 2], [1, 2, 0], [2, 0, 1], [0, 1, 3]]
_GAINS = (1.0, 1 / 16, 0.0)

_PASSED: WeakKeyDictionary[nn.Module, dict[object, Layout]] = WeakKeyDictionary()


def checked_anatomy(model: nn.Module) -> Anatomy:
    """A model's anatomy, with the layout under which scaling a query does what it should."""
    anatomy = find_anatomy(model)
    # The same object is tried again when an adapter is put into it, or switched.
    query, passed = next(iter(anatomy.sites.values())).query, _PASSED.setdefault(model, {})
    adapters = repr(getattr(model, "active_adapter", None)), len(getattr(model, "peft_config", ()))
    if (state := (id(query), anatomy.decoder.config._attn_implementation, adapters)) not in passed:
        passed[state] = _working_layout(model, anatomy)
    return replace(anatomy, layout=passed[state])


def agree(found: Tensor, expected: Tensor, *, scale: Tensor | None = None) -> bool:
    """Whether two results differ by no more than rounding in their precision can explain."""
    is_half = found.dtype.itemsize < 4 or torch.is_autocast_enabled(found.device.type)
    size = (expected if scale is None else scale).float().norm()
    error = (found.float() - expected.float()).norm()
    return bool(error <= (5e-2 if is_half else 1e-3) * size)


def _working_layout(model: nn.Module, anatomy: Anatomy) -> Layout:
    faults = []
    for layout in get_args(Layout):
        try:
            fault = _fault(model, replace(anatomy, layout=layout))
        except torch.OutOfMemoryError:
            raise
        except MISFITS as error:
            fault = f"its blocks are of an unknown kind ({first_line(error).rstrip('.'):.80})"
        if fault is None:
            return layout
        faults.append(fault)
    raise InputError(
        f"The heads of {type(anatomy.decoder).__name__} cannot be ablated: {faults[0]}. Use a "
        "decoder with plain causal attention, without ALiBi, sinks, gates or virtual tokens."
    )


def _fault(model: nn.Module, anatomy: Anatomy) -> str | None:
    count = anatomy.heads_per_layer
    chosen = {layer: (-1 - index) % count for index, layer in enumerate(anatomy.sites)}
    outputs, responds = _trial(model, anatomy, chosen), False
    for layer, head in chosen.items():
        intact, damped, flat = outputs[layer].unflatten(-1, (count, -1)).chunk(len(_GAINS))
        others = [other for other in range(count) if other != head]
        values = flat[:3, 0, head]
        means = values.float().cumsum(0) / torch.arange(1, 4, device=values.device)[:, None]
        if not intact.isfinite().all():
            return f"layer {layer} gives numbers that are not finite"
        if not agree(intact[3, :2], intact[0, :2]):
            return f"layer {layer} sees later tokens"
        if not agree(flat[:, :, others], intact[:, :, others]):
            return f"scaling one query in layer {layer} moves other heads"
        if not agree(flat[0, :, head], means, scale=values):
            return f"with a zero query, head {layer}.{head} does not return the mean of its values"
        moved = [(each - intact)[:, :, head].float().norm() for each in (damped, flat)]
        responds |= bool(moved[0] >= 0.1 * moved[1])
    return None if responds else "something undoes the scaling of its queries"


@torch.no_grad()
def _trial(model: nn.Module, anatomy: Anatomy, chosen: dict[int, int]) -> dict[int, Tensor]:
    """What each layer's heads return for `_ROWS`, under each of `_GAINS` on its chosen head."""
    rows = torch.tensor(_ROWS * len(_GAINS))
    gains = {layer: torch.ones(len(rows), anatomy.heads_per_layer) for layer in chosen}
    for layer, head in chosen.items():
        gains[layer][:, head] = torch.tensor(_GAINS).repeat_interleave(len(_ROWS))

    def random_input(hidden: Tensor) -> Tensor:
        vectors = torch.randn(4, hidden.shape[-1], generator=torch.Generator().manual_seed(0))
        return vectors[rows].to(hidden)

    outputs: dict[int, Tensor] = {}
    with ExitStack() as hooks, eval_mode(model), scaling(anatomy, gains, "uniform"):
        for layer, site in anatomy.sites.items():
            hooks.enter_context(replace_input(anatomy.blocks[layer], random_input))
            hooks.enter_context(
                site.output.register_forward_pre_hook(
                    lambda _, arguments, layer=layer: outputs.update({layer: arguments[0]})
                )
            )
        tokens = torch.zeros_like(rows, device=anatomy.decoder.device)
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **anatomy.bare)
    return outputs
