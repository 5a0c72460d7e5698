"""An upper confidence bound on the largest mean gap of the mixture's witnesses."""

import itertools
import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from .ranks import TIE
from .witnesses import BINS, fixed_witnesses, streams_of

_CONFIDENCE = 0.95


def gap_upper_bound(pairs: NDArray) -> tuple[float, float, float]:
    """The 95% bound, the largest mean gap, and that gap's standard error.

    The bound is the largest of the witnesses' bounds. It needs no correction for their number,
    since only the bound of the witness with the largest true gap has to hold.
    """
    count, streams = len(pairs), streams_of(pairs)
    # The learned witness is a mean of those that are ±1/2 on each bin.
    signs = np.array(list(itertools.product((-0.5, 0.5), repeat=BINS))).T
    means, variances = [], []
    for scores in np.moveaxis(streams, 2, 0):
        pool = np.sort(scores, axis=None)
        places = pool.searchsorted(scores - TIE) + pool.searchsorted(scores + TIE, side="right")
        ranks = (places + 1) / (2 * len(pool) + 2)
        fixed = np.array(list(map(fixed_witnesses, scores.flat, ranks.flat))).reshape(count, 2, -1)
        fixed = np.dstack([fixed, ranks < 0.02])  # A test for a fall bets on this far tail.
        for values, mixes in ((fixed, np.eye(fixed.shape[2])), (_one_hot_bins(ranks), signs)):
            gaps = values[:, 1] - values[:, 0]
            means += [np.abs(gaps.mean(axis=0) @ mixes)]
            variances += [((np.cov(gaps.T) @ mixes) * mixes).sum(axis=0)]
    mean, error = np.concatenate(means), np.sqrt(np.concatenate(variances).clip(0) / count)
    # The last term is for a gap so rare that these pairs happen to hold none.
    bounds = mean + NormalDist().inv_cdf(_CONFIDENCE) * error - math.log(1 - _CONFIDENCE) / count
    return float(bounds.max()), float(mean.max()), float(error[mean.argmax()])


def _one_hot_bins(ranks: NDArray) -> NDArray:
    return np.eye(BINS)[(BINS * ranks).astype(int)]
