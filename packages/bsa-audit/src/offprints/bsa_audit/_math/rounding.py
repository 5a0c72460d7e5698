"""How far apart two finished sets of scores may be through rounding alone."""

import numpy as np
from numpy.typing import NDArray

_RELATIVE = 1e-6  # Several times float32's error.
_DECIMALS = range(2, 7)


def tie_widths(baseline: NDArray, audited: NDArray) -> tuple[NDArray, NDArray]:
    """For each score, the distance within which another one counts as equal."""
    step = max(_rounding_step(baseline), _rounding_step(audited))
    # A little over half a step, as a score that was rounded twice may be that far off.
    return 0.55 * step + _RELATIVE * np.abs(baseline), 0.55 * step + _RELATIVE * np.abs(audited)


def _rounding_step(scores: NDArray) -> float:
    """The last decimal place, if all scores have at most six, or else 0.

    Whole numbers, tenths and hundredths are exact scores more often than rounded ones. So they
    count as having six decimals.
    """
    for decimals in _DECIMALS:
        parts = scores[:100], scores  # The first few are usually enough to say no.
        if all(np.allclose(part.round(decimals), part, rtol=1e-7, atol=0) for part in parts):
            return 10.0 ** -(decimals if decimals > _DECIMALS[0] else _DECIMALS[-1])
    return 0.0
