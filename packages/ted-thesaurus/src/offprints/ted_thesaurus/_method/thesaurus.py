"""The operational thesaurus: which phrases the model treats as alike, and which as opposed."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_int

from .._adapters.phrases import Pair, check_texts
from .._math.cosine import cosine_intervals, cosines
from .config import DISSIMILAR, SIMILAR, Threshold
from .embeddings import MOST_UNCHANGED, Embeddings

_log = logging.getLogger(__name__)

FEWEST_PROMPTS = 8  # A bootstrap of fewer says little.


@public
@dataclass(frozen=True, eq=False, repr=False)
class Thesaurus:
    """A model's opinion of each pair of phrases.

    Attributes:
        phrases: The order of the matrices' rows and columns.
        cosines: NaN for a phrase whose vector is zero, or that the model mostly ignores.
        low: The lower ends of their 95% intervals, or NaN without gradients from 8 or more prompts.
        high: The upper ends.
        opinions: +1 for similar, -1 for dissimilar, or 0.
        similar: The cosine above which a pair is similar.
        dissimilar: The cosine below which it is dissimilar.
    """

    phrases: tuple[str, ...]
    cosines: np.ndarray
    low: np.ndarray
    high: np.ndarray
    opinions: np.ndarray
    similar: float
    dissimilar: float

    def __repr__(self) -> str:
        alike, opposed = ((self.opinions == sign).sum() // 2 for sign in (1, -1))
        return (
            f"Thesaurus({len(self.phrases)} phrases, {alike} pairs above {self.similar:.2f}, "
            f"{opposed} below {self.dissimilar:.2f})"
        )

    @property
    def measured(self) -> list[str]:
        """The phrases that have cosines."""
        return [self.phrases[index] for index in np.flatnonzero(self.cosines.diagonal() > 0)]

    def cosine(self, first: str, second: str) -> float:
        """How alike the model treats two phrases."""
        return float(self.cosines[self._indices(first, second)])

    def interval(self, first: str, second: str) -> tuple[float, float]:
        """The 95% interval of their cosine."""
        indices = self._indices(first, second)
        return float(self.low[indices]), float(self.high[indices])

    def opinion(self, first: str, second: str) -> int:
        """+1, -1 or 0."""
        return int(self.opinions[self._indices(first, second)])

    def flagged(self) -> list[Pair]:
        """The pairs worth labelling, in both orders: the most similar first, then the least."""
        ranked = sorted(
            (-sign, -sign * self.cosines[row, column], row, column)
            for row, column in permutations(range(len(self.phrases)), 2)
            if (sign := self.opinions[row, column])
        )
        return [(self.phrases[row], self.phrases[column]) for *_, row, column in ranked]

    def _indices(self, first: str, second: str) -> tuple[int, int]:
        if missing := [phrase for phrase in (first, second) if phrase not in self.phrases]:
            raise InputError(f"{missing[0]!r} has no embedding. Add it to the phrases.")
        return self.phrases.index(first), self.phrases.index(second)


def operational_thesaurus(
    embeddings: Mapping[str, Any],
    *,
    similar: Threshold = SIMILAR,
    dissimilar: Threshold = DISSIMILAR,
    confident: bool = False,
    seed: int = 0,
) -> Thesaurus:
    """Call a pair similar if its cosine is above one threshold, and dissimilar if below another.

    Args:
        embeddings: What `embed_phrases` gives, or any mapping of phrase to vector.
        similar: A cosine, or a quantile of the pairs' cosines, written like `"q0.9"`. Cosines do
            not carry over between models. A quantile does, but always flags some pairs.
        dissimilar: Likewise.
        confident: Have an opinion only if the cosine's whole interval clears the threshold.
        seed: For the intervals.
    """
    seed = check_int("seed", seed, least=0)
    phrases, vectors = tuple(embeddings), _vectors(embeddings)
    if isinstance(embeddings, Embeddings):  # Ignored phrases would all be called similar.
        vectors[[embeddings.unchanged[phrase] > MOST_UNCHANGED for phrase in phrases]] = 0
    matrix = cosines(vectors)
    if zero := [
        phrase for phrase, x in zip(phrases, matrix.diagonal(), strict=True) if np.isnan(x)
    ]:
        _log.warning("There is no opinion of %s: ignored, or a zero vector.", ", ".join(zero))
    above_diagonal = matrix[np.triu_indices(len(phrases), 1)]
    if np.isnan(above_diagonal).all():
        raise InputError(
            "Fewer than two phrases change the outputs and have a vector that is not zero. Embed "
            "more, or use the setting steering."
        )
    upper = _threshold_as_cosine("similar", similar, above_diagonal)
    lower = _threshold_as_cosine("dissimilar", dissimilar, above_diagonal)
    if lower > upper:
        raise InputError(f"`dissimilar`, {lower:.3f}, is above `similar`, {upper:.3f}. Lower it.")

    low = high = np.full_like(matrix, np.nan)
    if isinstance(embeddings, Embeddings) and len(embeddings.prompts) >= FEWEST_PROMPTS:
        ends = cosine_intervals(embeddings.gradients, seed=seed)
        low, high = (np.where(np.isnan(matrix), np.nan, end) for end in ends)
    elif confident:
        raise InputError(f"`confident` needs gradients from {FEWEST_PROMPTS} or more prompts.")
    least, most = (low, high) if confident else (matrix, matrix)
    opinions = (least > upper).astype(int) - (most < lower)
    np.fill_diagonal(opinions, 0)
    return Thesaurus(phrases, matrix, low, high, opinions, upper, lower)


def _vectors(embeddings: Mapping[str, Any]) -> np.ndarray:
    check_texts("embeddings", embeddings)
    vectors: list[np.ndarray] = []
    for phrase, given in embeddings.items():
        vector = np.array(given.tolist() if hasattr(given, "tolist") else given, dtype=np.float64)
        if vector.ndim != 1 or (vectors and vector.shape != vectors[0].shape):
            raise InputError(
                f"The embedding of {phrase!r} has shape {vector.shape}. Give vectors of one length."
            )
        if not np.isfinite(vector).all():
            raise InputError(f"The embedding of {phrase!r} is not finite. Leave it out.")
        vectors.append(vector)
    return np.stack(vectors)


def _threshold_as_cosine(name: str, threshold: Threshold, all_cosines: np.ndarray) -> float:
    is_quantile = isinstance(threshold, str) and threshold.startswith("q")
    try:
        value = float(str(threshold)[1:] if is_quantile else threshold)
    except (TypeError, ValueError):
        value = math.nan
    if not (0 if is_quantile else -1) <= value <= 1:
        raise InputError(
            f"`{name}` is {threshold!r}. Give a cosine from -1 to 1, or a quantile such as q0.9."
        )
    return float(np.nanquantile(all_cosines, value)) if is_quantile else value
