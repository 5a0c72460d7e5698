"""Try the hooks on a model before trusting them.

Every block is given the same few random positions, and each head's output is watched. Nothing asks
for attention patterns, so the model is checked with the attention kernel that it really uses.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from offprints.shared.errors import InputError, first_line
from offprints.shared.lm import prefix_tree
from offprints.shared.torch_utils import eval_mode

from .heads import Architecture, QueryLayout, find_architecture, replace_input, scale_heads

# What a model raises when a tensor is not as it expects.
MISFITS = (*prefix_tree.MISFITS, KeyError)

# The test sequences, as indices of four random vectors. A head's output at position 0 is that
# position's value vector, so the first three rows reveal the three values of row 0. The last row
# differs from row 0 only at its end, which tests causality.
_ROWS = [[0, 1, 2], [1, 2, 0], [2, 0, 1], [0, 1, 3]]
_GAINS = (1.0, 1 / 16, 0.0)

_CHECKED_LAYOUTS: WeakKeyDictionary[nn.Module, dict[object, QueryLayout]] = WeakKeyDictionary()


def checked_architecture(model: nn.Module) -> Architecture:
    """A model's attention modules, with the query layout under which the hooks pass the check."""
    architecture = find_architecture(model)
    # The same object is tried again when an adapter is put into it, or switched.
    query, passed = (
        next(iter(architecture.attention.values())).query,
        _CHECKED_LAYOUTS.setdefault(model, {}),
    )
    adapters = repr(getattr(model, "active_adapter", None)), len(getattr(model, "peft_config", ()))
    if (
        state := (id(query), architecture.decoder.config._attn_implementation, adapters)
    ) not in passed:
        passed[state] = _working_layout(model, architecture)
    return replace(architecture, layout=passed[state])


def agree(found: Tensor, expected: Tensor, *, scale: Tensor | None = None) -> bool:
    """Whether two results differ by no more than rounding in their precision can explain."""
    is_half = found.dtype.itemsize < 4 or torch.is_autocast_enabled(found.device.type)
    size = (expected if scale is None else scale).float().norm()
    error = (found.float() - expected.float()).norm()
    return bool(error <= (5e-2 if is_half else 1e-3) * size)


def _working_layout(model: nn.Module, architecture: Architecture) -> QueryLayout:
    faults = []
    for layout in get_args(QueryLayout):
        try:
            fault = _find_fault(model, replace(architecture, layout=layout))
        except torch.OutOfMemoryError:
            raise
        except MISFITS as error:
            fault = f"its blocks are of an unknown kind ({first_line(error).rstrip('.'):.80})"
        if fault is None:
            return layout
        faults.append(fault)
    raise InputError(
        f"The heads of {type(architecture.decoder).__name__} cannot be ablated: {faults[0]}. Use a "
        "decoder with plain causal attention, without ALiBi or virtual tokens."
    )


def _find_fault(model: nn.Module, architecture: Architecture) -> str | None:
    """How the hooks fail to do what `ablate` promises, in words, or None if they work."""
    count = architecture.heads_per_layer
    chosen = {layer: (-1 - index) % count for index, layer in enumerate(architecture.attention)}
    outputs, responds = _head_outputs(model, architecture, chosen), False
    for layer, head in chosen.items():
        intact, damped, flat = outputs[layer].unflatten(-1, (count, -1)).chunk(len(_GAINS))
        others = [other for other in range(count) if other != head]
        values = flat[:3, 0, head]
        # A sink weighs as much as so many more positions, whose values are zero.
        sinks = architecture.attention[layer].sinks
        extra = 0.0 if sinks is None else sinks[head].float().exp().item()
        counts = torch.arange(1, 4, device=values.device)[:, None]
        means = values.float().cumsum(0) * (1 + extra) / (counts + extra)
        if not intact.isfinite().all():
            return f"layer {layer} gives numbers that are not finite"
        if not agree(intact[3, :2], intact[0, :2]):
            return f"layer {layer} sees later tokens"
        if not agree(flat[:, :, others], intact[:, :, others]):
            return f"scaling one query in layer {layer} moves other heads"
        if not agree(flat[0, :, head], means, scale=values):
            return f"with a zero query, head {layer}.{head} does not return the mean of its values"
        moved = [(scaled - intact)[:, :, head].float().norm() for scaled in (damped, flat)]
        responds |= bool(moved[0] >= 0.1 * moved[1])
    return None if responds else "something undoes the scaling of its queries"


@torch.no_grad()
def _head_outputs(
    model: nn.Module, architecture: Architecture, chosen: dict[int, int]
) -> dict[int, Tensor]:
    """What each layer's heads return for `_ROWS`, under each of `_GAINS` on its chosen head."""
    rows = torch.tensor(_ROWS * len(_GAINS))
    gains = {layer: torch.ones(len(rows), architecture.heads_per_layer) for layer in chosen}
    for layer, head in chosen.items():
        gains[layer][:, head] = torch.tensor(_GAINS).repeat_interleave(len(_ROWS))

    def random_input(hidden: Tensor) -> Tensor:
        vectors = torch.randn(4, hidden.shape[-1], generator=torch.Generator().manual_seed(0))
        return vectors[rows].to(hidden)

    outputs: dict[int, Tensor] = {}
    with ExitStack() as hooks, eval_mode(model), scale_heads(architecture, gains, "uniform"):
        for layer, attention in architecture.attention.items():
            hooks.enter_context(replace_input(architecture.blocks[layer], random_input))
            if attention.gate:
                level = partial(_level_gates, attention.head_size)
                hooks.enter_context(attention.gate.register_forward_hook(level))
            hooks.enter_context(
                attention.output.register_forward_pre_hook(
                    lambda _, arguments, layer=layer: outputs.update({layer: arguments[0]})
                )
            )
        tokens = torch.zeros_like(rows, device=architecture.decoder.device)
        model(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), **architecture.forward_options
        )
    return outputs


def _level_gates(size: int, _: nn.Module, __: tuple, out: Tensor) -> Tensor:
    """A forward hook that gives all positions the same output gate, which then hides no mean."""
    parts = out.unflatten(-1, (-1, 2, size)).clone()
    parts[..., 1, :] = 0
    return parts.flatten(-3)
