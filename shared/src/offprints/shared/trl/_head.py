"""Apply the language-model head only where a token is scored, and never to too many at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# The most logits that exist at once: 256 MiB in float32.
LOGIT_BUDGET = 2**26


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: scale it, and perhaps cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def score_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """Reduce `(n, vocabulary)` logits to `(n, 4)` scores, in float32 or wider.

    The columns are the target's log-probability, which alone has a gradient, and what TRL logs:
    the entropy, the mean logit, and whether the target is the likeliest token.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logps = logits.log_softmax(dim=-1, dtype=dtype)
    chosen = logps.gather(-1, targets.to(logps.device)[:, None])[:, 0]
    with torch.no_grad():
        # In blocks, to spare the memory of two more copies. 0 * -inf counts as 0.
        blocks = logps.split(32 if logps.is_cpu else 1024)
        entropy = torch.cat([-block.exp().mul_(block).nansum(dim=-1) for block in blocks])
        mean_logit = logits.mean(dim=-1, dtype=dtype)
        is_top = (chosen == logps.amax(dim=-1)).to(dtype)
    return torch.stack([chosen, entropy, mean_logit, is_top], dim=-1)


def score_slots(
    forward: Callable[[], Any],
    head: nn.Module,
    slots: Tensor,
    targets: Tensor,
    squash: Squash | None,
) -> Tensor:
    """Run the model, and score `targets[i]` from the hidden state at `slots[i]`.

    A hook lets only those states reach the head, so the model's own code makes their logits. The
    states beyond the budget are projected here, in chunks that the backward pass recomputes.

    Args:
        forward: Calls the model and returns its output.
        head: The model's output embeddings.
        slots: Indices into the flattened grid of tokens, shape `(n,)`.
        targets: Token ids, shape `(n,)`.
        squash: What follows a plain linear head. With None nothing is chunked.

    Returns:
        The columns of `score_logits`, shape `(n, 4)`.
    """
    if len(slots) == 0:  # Score one token and drop it, so that every weight still gets a gradient.
        return score_slots(forward, head, slots.new_zeros(1), targets.new_zeros(1), None)[:0]

    size = len(slots)
    if squash is not None and isinstance(head, nn.Linear):
        size = max(1, LOGIT_BUDGET // head.out_features)
    states: list[Tensor] = []

    def select(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        states.extend(args[0].flatten(0, 1)[slots.to(args[0].device)].split(size))
        return states[0][None]

    def project(hidden: Tensor, ids: Tensor) -> Tensor:
        assert squash is not None
        return score_logits(squash(head(hidden)), ids)

    with head.register_forward_pre_hook(select):
        logits = forward().logits[0]
    first, *others = targets.split(size)
    # The first chunk is scored last: the backward pass then frees it before it rebuilds the others.
    chunks = [
        checkpoint(project, hidden, ids, use_reentrant=False)
        for hidden, ids in zip(states[1:], others, strict=True)
    ]
    return torch.cat([score_logits(logits, first), *chunks])
