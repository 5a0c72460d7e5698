"""The losses that stay valid under a link: those of the margin h alone, where Z(x) cancels."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def _sigmoid(margin: Tensor, flip: float) -> Tensor:
    """Cross-entropy against a label that is wrong with probability `flip` (conservative DPO)."""
    return (1 - flip) * F.softplus(-margin) + flip * F.softplus(margin)


def _robust(margin: Tensor, flip: float) -> Tensor:
    """The unbiased estimate of the clean loss from labels flipped with probability `flip`."""
    return ((1 - flip) * F.softplus(-margin) - flip * F.softplus(margin)) / (1 - 2 * flip)


def _hinge(margin: Tensor, _: float) -> Tensor:
    return F.relu(1 - margin)


MARGIN_LOSSES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "sigmoid": _sigmoid,
    "robust": _robust,
    "hinge": _hinge,
}
