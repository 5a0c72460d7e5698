"""Cosines between mean vectors, and how far they depend on the choice of prompts."""

import numpy as np

_Z95 = 1.959964


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """The vectors on the last axis, scaled to length 1. A zero vector has NaN."""
    with np.errstate(invalid="ignore"):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _fisher(cosine: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(cosine, -1 + 1e-6, 1 - 1e-6, dtype=np.float64))


def cosines(vectors: np.ndarray) -> np.ndarray:
    """The cosine of each two rows of `(phrases, width)`. A zero vector has NaN."""
    unit = unit_length(vectors)
    return np.clip(unit @ unit.T, -1, 1)


def cosine_intervals(
    vectors: np.ndarray, *, seed: int, draws: int = 300
) -> tuple[np.ndarray, np.ndarray]:
    r"""95% bootstrap intervals for the cosines of the phrases' mean vectors.

    $$ \tanh(z \pm 1.96\, \mathrm{sd}(z^*)), \qquad z = \operatorname{artanh} \cos $$

    Each draw resamples the prompts, for all phrases alike. Only the draws' spread is used: in many
    dimensions a resample is noisier than the sample, which shifts every percentile.

    Args:
        vectors: Shape `(phrases, prompts, width)`.
        seed: For the draws.
        draws: How many resamples.

    Returns:
        The lower and upper ends, each `(phrases, phrases)`.
    """
    count = vectors.shape[1]
    weights = np.random.default_rng(seed).multinomial(count, [1 / count] * count, size=draws)
    z = _fisher(cosines(vectors.mean(axis=1, dtype=np.float64)))
    total, squares = np.zeros_like(z), np.zeros_like(z)
    for chunk in np.array_split(weights.astype(vectors.dtype), max(1, draws // 25)):
        for means in (chunk @ vectors).swapaxes(0, 1):
            shift = _fisher(cosines(means)) - z
            total += shift
            squares += shift**2
    spread = np.sqrt(np.maximum(squares - total**2 / draws, 0) / (draws - 1))
    return np.tanh(z - _Z95 * spread), np.tanh(z + _Z95 * spread)


def split_half(vectors: np.ndarray, *, seed: int, splits: int = 20) -> np.ndarray:
    """For each phrase, the mean cosine between its embeddings from two halves of the prompts."""
    generator, count = np.random.default_rng(seed), vectors.shape[1]
    halves = np.stack([generator.permutation(count) < count // 2 for _ in range(splits)])
    first, second = (
        unit_length(half.astype(vectors.dtype) @ vectors) for half in (halves, ~halves)
    )
    return (first * second).sum(axis=-1).mean(axis=-1)
