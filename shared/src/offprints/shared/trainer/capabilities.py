"""Find out which parts of the fast path a model can take, by trying them on it."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..lm.prefix_tree import MISFITS, is_exact, tree_limits, tree_obstacle
from ..lm.scoring import LogitSoftcap, head_at, log_probs, token_log_probs
from ..torch_utils import eval_mode
from . import flex as flex_rows
from . import head_scoring
from .head_scoring import score_inside_head
from .lean_steps import is_compiled
from .pair_layout import packed_layout, padded_layout
from .shards import is_sharded


@dataclass(frozen=True)
class Capabilities:
    """What is known to be exact on one model.

    Attributes:
        options: Keyword arguments for each of its forward passes.
        head: Its LM head, if that can be given the scored positions alone.
        softcap: What follows the head, if the head can be applied in chunks.
        max_width: The widest packed row that it takes, or 0 if it takes none.
        obstacle: Why something that was asked for is off.
        inside_head: How `score_inside_head` serves it, if that is the way to score.
        flex: Whether it takes packed rows under a block mask.
    """

    options: dict[str, bool]
    head: nn.Module | None = None
    softcap: LogitSoftcap | None = None
    max_width: int = 0
    obstacle: str | None = None
    inside_head: Literal["fused", "chunked"] | None = None
    flex: bool = False


def probe_capabilities(
    model: nn.Module,
    bare: PreTrainedModel,
    device: torch.device,
    *,
    select: bool,
    pack: bool,
    flex: bool = False,
    matrix: nn.Linear | None = None,
) -> Capabilities:
    """Compare each shortcut with the model's own logits, on made-up tokens.

    The tokens are fixed, so all ranks make the same calls and reach the same verdict. A caller
    that can apply the head by itself, also when it is wrapped or sharded, names it as `matrix`.
    `flex` says that there may be sequences so long that a block mask is worth its compilation.
    """
    config = bare.config.get_text_config()
    routed = getattr(config, "output_router_logits", False)
    options = {"output_router_logits": False} if routed else {}
    head: Any = matrix or bare.get_output_embeddings()
    if any(map(is_compiled, model.modules())):
        return Capabilities(
            options, obstacle="a compiled model does not see new hooks" if select else None
        )

    ids = torch.randint(config.vocab_size // 2, (4, 8), generator=torch.Generator().manual_seed(0))
    ids = ids.to(device)
    padded, targets = padded_layout(ids, torch.ones_like(ids)), ids[:, 1:].flatten()

    def forward() -> Any:
        return model(**padded.inputs, use_cache=False, **options)

    def head_runs_alone(head: nn.Module) -> bool:
        try:
            with head_at(head, padded.slots[:, :-1].flatten()) as selection:
                output = forward()
            found = token_log_probs(selection.logits(output), targets)
        except MISFITS:
            return False
        return selection.hidden is not None and is_exact(found, expected, bare.dtype)

    def scores_inside(way: str, softcap: LogitSoftcap) -> bool:
        slots = padded.slots[:, :-1].flatten()
        try:
            scores = score_inside_head(forward, head, slots, targets, softcap, fused=way == "fused")
        except MISFITS:
            return False
        return is_exact(scores[:, 0], expected, bare.dtype)

    with torch.no_grad(), eval_mode(model):
        expected = token_log_probs(_own_logits(forward, bare)[:, :-1].flatten(0, 1), targets)
        if not select:
            return Capabilities(options)
        if head is None or not head_runs_alone(head):
            return Capabilities(options, obstacle="the model's head cannot be applied by itself")
        is_usable = matrix is not None or _is_plain_linear(head)
        softcap = _measure_softcap(forward, head) if is_usable else None
        inside: Any = None
        if softcap and matrix is None:
            ways: Any = ["fused"] if device.type in head_scoring.FUSED_DEVICES else []
            ways += ["chunked"] if is_sharded(model) else []
            inside = next((way for way in ways if scores_inside(way, softcap)), None)
            softcap = None if is_sharded(model) and not inside else softcap
        found = Capabilities(options, head, softcap, inside_head=inside)
        if not pack:
            return found
        if obstacle := tree_obstacle(model, device=device, **options):
            return replace(found, obstacle=obstacle)
        takes_flex = (
            flex
            and device.type in flex_rows.FLEX_DEVICES
            and _takes_flex(model, bare, ids, options)
        )
    return replace(found, max_width=tree_limits(bare).sequence, flex=takes_flex)


def _takes_flex(model: nn.Module, bare: Any, ids: Tensor, options: dict[str, bool]) -> bool:
    """Whether a block mask gives what a dense one does. Its kernel may not even compile here."""
    ids = torch.cat([ids[:1, :4].expand(len(ids), -1), ids[:, 4:]], dim=1)  # A shared prompt.

    def logps(*, flex: bool) -> Tensor:
        sizes: Any = {
            "token_cost": 1e6,
            "max_width": tree_limits(bare).sequence,
            "dtype": bare.dtype,
        }
        layout = packed_layout(ids, torch.ones_like(ids), flex=flex, **sizes)
        with flex_rows.flex_attention_in(bare) if layout.is_flex else nullcontext():
            logits = model(**layout.inputs, use_cache=False, **options).logits
        return log_probs(logits.flatten(0, 1)[layout.slots.flatten()])

    try:
        return is_exact(logps(flex=True), logps(flex=False), bare.dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The compiler has error classes of its own.
        return False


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


def _measure_softcap(forward: Callable[[], Any], head: nn.Module) -> LogitSoftcap | None:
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
    softcap = LogitSoftcap(scale, limit if limit < scale * large / 2 else None)
    expected = softcap(sent[0]).to(logits.device)
    fits = logits.shape == expected.shape and torch.allclose(logits, expected, atol=1e-4)
    return softcap if fits else None


def _is_plain_linear(head: Any) -> bool:
    """Whether the head is a matrix and no more. FSDP gives it a class of its own."""
    return type(head).forward is nn.Linear.forward and not head.weight.is_meta
