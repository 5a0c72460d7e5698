"""Find out which parts of the fast path a model can take, by trying them on it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..borrowed import evaluating
from ..errors import InputError
from ._head import Squash, score_logits, score_slots
from ._layout import Layout, packed_layout, padded_layout

_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "max_position_embeddings")
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class Abilities:
    """What is known to be exact on one model.

    Attributes:
        options: Keyword arguments for each of its forward passes.
        head: Its head, if that can be given the scored positions alone.
        squash: What follows the head, if the head can be applied in chunks.
        max_width: The widest packed row that it takes, or 0 if it takes none.
        obstacle: Why something that was asked for is off.
    """

    options: dict[str, bool]
    head: nn.Module | None = None
    squash: Squash | None = None
    max_width: int = 0
    obstacle: str | None = None


def find_abilities(
    model: nn.Module,
    bare: PreTrainedModel,
    device: torch.device,
    *,
    select: bool,
    pack: bool,
    matrix: nn.Linear | None = None,
) -> Abilities:
    """Compare each shortcut with the model's own logits, on two made-up pairs.

    The pairs are fixed, so all ranks make the same calls and reach the same verdict. A caller
    that can apply the head by itself, also when it is wrapped or sharded, names it as `matrix`.
    """
    config = bare.config.get_text_config()
    routed = getattr(config, "output_router_logits", False)
    options = {"output_router_logits": False} if routed else {}
    head: Any = matrix or bare.get_output_embeddings()
    if any(map(_is_compiled, model.modules())):
        return Abilities(
            options, obstacle="a compiled model does not see new hooks" if select else None
        )

    ids = torch.randint(config.vocab_size // 2, (4, 8), generator=torch.Generator().manual_seed(0))
    ids[2:, :3] = ids[:2, :3]
    ids = ids.to(device)
    real, targets = torch.ones_like(ids), ids[:, 1:].flatten()

    def forward(layout: Layout) -> Any:
        return model(**layout.inputs, use_cache=False, **options)

    def agrees(layout: Layout) -> bool:
        slots = layout.slots[:, :-1].flatten()
        try:
            found = score_slots(partial(forward, layout), head, slots, targets, None)
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        error = (found[:, 0] - expected).abs().mean()
        return bool(error <= _tolerance(bare, device) * expected.std())

    with torch.no_grad(), evaluating(model):
        padded = padded_layout(ids, real)
        logits = _own_logits(partial(forward, padded), bare)
        expected = score_logits(logits[:, :-1].flatten(0, 1), targets)[:, 0]
        if not select:
            return Abilities(options)
        if head is None or not agrees(padded):
            return Abilities(options, obstacle="the model's head cannot be applied by itself")
        is_usable = matrix is not None or _is_whole(model, head)
        squash = _measure_squash(partial(forward, padded), head) if is_usable else None
        if not pack:
            return Abilities(options, head, squash)

        obstacle = _known_obstacle(bare)
        if obstacle is None:
            packed = packed_layout(ids, real, token_cost=1e9, max_width=32, dtype=bare.dtype)
            if not agrees(packed):
                obstacle = "the model does not follow a custom mask and position ids"
    if obstacle:
        return Abilities(options, head, squash, obstacle=obstacle)
    windows = [getattr(config, name, None) for name in _WINDOWS]
    widths = [window for window in windows if isinstance(window, int) and window > 0]
    return Abilities(options, head, squash, max_width=min(widths, default=sys.maxsize))


def _own_logits(forward: Callable[[], Any], bare: PreTrainedModel) -> Tensor:
    """Run the model, and make sure that it was this model that ran."""
    calls = []
    with ExitStack() as hooks:
        for part in bare.children():
            hooks.enter_context(part.register_forward_pre_hook(lambda *_: calls.append(True)))
        logits = forward().logits
    if not calls:
        raise InputError(
            "The model or its reference is a copy whose patched `forward` still runs the original. "
            "Load `model` and `ref_model` separately, with from_pretrained."
        )
    return logits


def _known_obstacle(bare: PreTrainedModel) -> str | None:
    """What rules packing out, though rounding noise could hide it from a short trial."""
    config = bare.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"{config._attn_implementation} takes no custom mask"
    layers = set(getattr(config, "layer_types", None) or ())
    if getattr(bare, "_is_stateful", False) or layers - _PLAIN_LAYERS:
        return "the model has recurrent or other special layers"
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "ALiBi ignores position ids"
    adapters = getattr(bare, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "activated LoRA needs one sequence a row"
    return None


def _measure_squash(forward: Callable[[], Any], head: nn.Module) -> Squash | None:
    """Put known numbers in place of the head's output, and see what the model makes of them."""
    small, large = 2.0**-20, 2.0**40
    sent: list[Tensor] = []

    def replace(_: nn.Module, __: tuple, output: Tensor) -> Tensor:
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        ramp[0], ramp[1] = small, large
        sent.append(ramp)
        return ramp.repeat(*output.shape[:-1], 1)

    with head.register_forward_hook(replace):
        logits = forward().logits[0, 0].float()
    scale, limit = logits[0].item() / small, logits[1].item()
    squash = Squash(scale, limit if limit < scale * large / 2 else None)
    expected = squash(sent[0]).to(logits.device)
    fits = logits.shape == expected.shape and torch.allclose(logits, expected, atol=1e-4)
    return squash if fits else None


def _is_whole(model: nn.Module, head: nn.Module) -> bool:
    """Whether the head is a plain matrix that is usable outside the model's forward pass."""
    from torch.distributed.fsdp import FSDPModule

    sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    return type(head) is nn.Linear and not head.weight.is_meta and not sharded


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def _tolerance(bare: PreTrainedModel, device: torch.device) -> float:
    """The rounding error to allow, as a share of the spread of the log-probabilities."""
    return 0.1 if bare.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type) else 2e-3
