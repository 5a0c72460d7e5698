"""How far a policy has moved from its reference, judged from the log-ratios of pairs."""

import math

import numpy as np
import torch
from torch import Tensor

from .loss import Link

_PERCENTILES = (5, 50, 95)


def drift_statistics(logratios: Tensor, link: Link) -> dict[str, float]:
    """Summarise log-ratios of shape `(pairs, 2)`, chosen first."""
    statistics = {
        f"{side}_p{percent:02}": float(value)
        for side, values in zip(("chosen", "rejected"), logratios.T.numpy(), strict=True)
        for percent, value in zip(_PERCENTILES, np.percentile(values, _PERCENTILES), strict=True)
    }
    statistics["max_logratio"] = logratios.max().item()
    statistics["past_knee"] = (link.alpha * logratios > link.knee).any(dim=1).double().mean().item()
    if link.margin_clip is not None:
        clipped = link.margin(*logratios.T).abs() >= link.margin_clip
        statistics["clipped"] = clipped.double().mean().item()
    return statistics


def coverage_statistics(logratios: Tensor) -> dict[str, float]:
    r"""Estimate the coverage $C^\pi = E_{ref}[z^2]$ from answers that the reference generated.

    It is given as a logarithm, since $z^2$ soon overflows. Its effective sample size is
    $(\sum z^2)^2 / \sum z^4$: near 1, a single answer makes the whole estimate.
    """
    squares = 2 * logratios.double().flatten()
    total = torch.logsumexp(squares, dim=0).item()
    return {
        "log_coverage": total - math.log(len(squares)),
        "coverage_ess": math.exp(2 * total - torch.logsumexp(2 * squares, dim=0).item()),
    }
