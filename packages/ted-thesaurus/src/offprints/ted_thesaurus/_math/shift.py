"""The signed test: does asking for one phrase move the outputs towards another?"""

import numpy as np
from scipy import special

_SIGN_LEVEL = 0.05


def signed_test(centered: np.ndarray, meanings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    r"""Test each ordered pair of an asked phrase $a$ and an observed phrase $b$.

    With $d_{aj}$ the vector of $a$ on prompt $j$, and $m_b$ the encoding of the phrase $b$ itself:

    $$ \text{likeness} = \frac{1}{n(n-1)} \sum_{j \ne k} d_{aj} \cdot d_{bk} \qquad
    \text{shift} = \frac{1}{n} \sum_j d_{aj} \cdot m_b $$

    The likeness gives the p-value. It leaves $j = k$ out, as two outputs for one prompt often open
    with the same words. But a model that tells a story for any mood makes "joyful" like "sad", so
    the p-value is 1 unless the shift has the same sign, at a one-sided level of 5%.

    Args:
        centered: Shape `(phrases, prompts, width)`, with a mean of zero over the phrases.
        meanings: Shape `(phrases, width)`.

    Returns:
        The shifts, and Benjamini and Hochberg's q-values. Both are `(asked, observed)`.
    """
    from scipy.stats import false_discovery_control  # It takes most of a second to import.

    freedom = centered.shape[1] - 1
    likeness, (shifts, shift_t) = likeness_t(centered), shifts_towards(centered, meanings)
    agrees = special.stdtr(freedom, -shift_t * np.sign(likeness)) <= _SIGN_LEVEL
    p_values = np.where(agrees, 2 * special.stdtr(freedom, -abs(likeness)), 1)
    q_values, is_pair = np.full_like(shifts, np.nan), ~np.eye(len(centered), dtype=bool)
    q_values[is_pair] = false_discovery_control(p_values[is_pair])
    return shifts, q_values


def likeness_t(centered: np.ndarray) -> np.ndarray:
    """Each pair's likeness, over its jackknife standard error."""
    count, total = centered.shape[1], centered.sum(axis=1)
    sums = squares = np.zeros((len(centered),) * 2)
    for vectors in centered.swapaxes(0, 1):  # A prompt at a time, to hold only one value a pair.
        products = vectors @ (total - vectors).T
        sums, squares = sums + products + products.T, squares + (products + products.T) ** 2
    return _t(sums, squares, count) * (count - 2) / (2 * (count - 1))


def shifts_towards(centered: np.ndarray, meanings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's shift, and its t-statistic."""
    count, sums = centered.shape[1], centered.sum(axis=1) @ meanings.T
    squares = sum((vectors @ meanings.T) ** 2 for vectors in centered.swapaxes(0, 1))
    return sums / count, _t(sums, np.asarray(squares), count)


def _t(sums: np.ndarray, squares: np.ndarray, count: int) -> np.ndarray:
    """Student's statistic, from the sums of some values and of their squares."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return sums / np.sqrt(np.maximum(count * squares - sums**2, 0) / (count - 1))
