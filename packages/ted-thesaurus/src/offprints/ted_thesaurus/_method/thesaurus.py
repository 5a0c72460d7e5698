"""The operational thesaurus: which phrases the model treats as alike, and which as opposed."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress, permutations
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.validate import check_float, check_int

from .._adapters.phrases import Pair, check_texts
from .._math.cosine import cosine_intervals, cosines
from .._math.shift import signed_test
from .config import DISSIMILAR, FDR, SIMILAR, Threshold
from .embeddings import MOST_UNCHANGED, Embeddings

_log = logging.getLogger(__name__)

FEWEST_PROMPTS = 8  # A bootstrap of fewer says little.
FEWEST_PHRASES = 4


@public
@dataclass(frozen=True, eq=False, repr=False)
class Thesaurus:
    """A model's opinion of each pair of phrases.

    Attributes:
        phrases: The order of the matrices' rows and columns.
        cosines: NaN for a phrase whose vector is zero, or that the model mostly ignores.
        low: The lower ends of their 95% intervals, or NaN with fewer than 8 prompts.
        high: The upper ends.
        opinions: By asked and observed phrase: +1 for similar, -1 for dissimilar, or 0. Under the
            signed test, +1 says that the first brings the second, and -1 that it removes it.
        similar: The cosine above which a pair is similar, or NaN under the signed test.
        dissimilar: The cosine below which it is dissimilar.
        shifts: Under the signed test, how much further towards the observed phrase the asked
            one's outputs lie than the average phrase's. Otherwise NaN.
        q_values: The lowest false discovery rate at which each pair has an opinion, or NaN.
    """

    phrases: tuple[str, ...]
    cosines: np.ndarray
    low: np.ndarray
    high: np.ndarray
    opinions: np.ndarray
    similar: float
    dissimilar: float
    shifts: np.ndarray
    q_values: np.ndarray

    def __repr__(self) -> str:
        alike, opposed = ((self.opinions == sign).sum() for sign in (1, -1))
        if self.is_tested:
            counts = f"{alike} ordered pairs similar, {opposed} dissimilar"
        else:
            counts = f"{alike // 2} pairs above {self.similar:.2f}, "
            counts += f"{opposed // 2} below {self.dissimilar:.2f}"
        return f"Thesaurus({len(self.phrases)} phrases, {counts})"

    @property
    def is_tested(self) -> bool:
        """Whether the opinions come from the signed test, and not from thresholds."""
        return math.isnan(self.similar)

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

    def shift(self, asked: str, observed: str) -> tuple[float, float]:
        """Under the signed test, a pair's shift and its q-value."""
        indices = self._indices(asked, observed)
        return float(self.shifts[indices]), float(self.q_values[indices])

    def opinion(self, first: str, second: str) -> int:
        """+1, -1 or 0."""
        return int(self.opinions[self._indices(first, second)])

    def flagged(self) -> list[Pair]:
        """The pairs worth labelling, as (asked, observed): the most similar, and then the least."""
        strengths = self.shifts if self.is_tested else self.cosines
        ranked = sorted(
            (-sign, -sign * strengths[row, column], row, column)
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
    similar: Threshold | None = None,
    dissimilar: Threshold | None = None,
    fdr: float | None = None,
    confident: bool = False,
    seed: int = 0,
) -> Thesaurus:
    """Decide which pairs of phrases the model treats as similar, and which as dissimilar.

    Output embeddings get the signed test. Gradients and plain vectors get the paper's two
    thresholds on the cosine. So do output embeddings, if they are centred, or if a threshold or
    `confident` is given.

    Args:
        embeddings: What `embed_phrases` gives, or any mapping of phrase to vector.
        similar: A cosine, or a quantile of the pairs' cosines, written like `"q0.9"`. Cosines do
            not carry over between models. A quantile does, but always flags some pairs. By
            default `"q0.9"`.
        dissimilar: Likewise, and by default `"q0.1"`.
        fdr: The false discovery rate of the signed test: 0.05 by default.
        confident: Have an opinion only if the cosine's whole interval clears the threshold.
        seed: For the intervals.
    """
    seed = check_int("seed", seed, least=0)
    phrases, vectors = tuple(embeddings), _vectors(embeddings)
    built = embeddings if isinstance(embeddings, Embeddings) else None
    has_thresholds = similar is not None or dissimilar is not None or confident
    meanings = built.meanings if built and not has_thresholds else None
    if fdr is not None and meanings is None:
        raise InputError(
            "`fdr` is for the signed test, which takes output embeddings, and no `similar`, "
            "`dissimilar`, `center` or `confident`. Leave it out, or those."
        )
    if built:  # Ignored phrases would all be called similar.
        vectors[[built.unchanged[phrase] > MOST_UNCHANGED for phrase in phrases]] = 0
    is_measured = np.count_nonzero(vectors, axis=1) > 0
    if zero := list(compress(phrases, ~is_measured)):
        _log.warning(
            "There is no opinion of %s as a request: ignored, refused, or a zero vector.",
            ", ".join(zero),
        )
    if is_measured.sum() < 2:
        is_editing = built and built.recipe.setting == "editing"
        raise InputError(
            "Fewer than two phrases change the outputs and have a vector that is not zero. Embed "
            f"more{', or use the setting steering' if is_editing else ''}."
        )
    if built and meanings is not None:
        return _tested(built, meanings, is_measured, FDR if fdr is None else fdr, seed)

    matrix = cosines(vectors)
    unknown = low = high = np.full_like(matrix, np.nan)
    if built and len(built.prompts) >= FEWEST_PROMPTS:
        ends = cosine_intervals(built.vectors, seed=seed)
        low, high = (np.where(np.isnan(matrix), np.nan, end) for end in ends)
    elif confident:
        raise InputError(f"`confident` needs embeddings from {FEWEST_PROMPTS} or more prompts.")
    above_diagonal = matrix[np.triu_indices(len(phrases), 1)]
    upper = _threshold_as_cosine("similar", SIMILAR if similar is None else similar, above_diagonal)
    dissimilar = DISSIMILAR if dissimilar is None else dissimilar
    lower = _threshold_as_cosine("dissimilar", dissimilar, above_diagonal)
    if lower > upper:
        raise InputError(f"`dissimilar`, {lower:.3f}, is above `similar`, {upper:.3f}. Lower it.")
    least, most = (low, high) if confident else (matrix, matrix)
    opinions = (least > upper).astype(int) - (most < lower)
    np.fill_diagonal(opinions, 0)
    return Thesaurus(phrases, matrix, low, high, opinions, upper, lower, unknown, unknown)


def _tested(
    embeddings: Embeddings, meanings: np.ndarray, is_measured: np.ndarray, fdr: float, seed: int
) -> Thesaurus:
    """The signed test's thesaurus. Its cosines are of centred vectors."""
    check_float("fdr", fdr, least=0, most=0.5)
    if embeddings.sentiment_axis is None:
        raise InputError("The signed test needs a `sentiment_axis`. Embed the phrases again.")
    vectors = embeddings.vectors[is_measured].astype(np.float64)
    if len(vectors) < FEWEST_PHRASES or vectors.shape[1] < FEWEST_PROMPTS:
        raise InputError(
            f"The signed test needs {FEWEST_PHRASES} phrases that change the outputs, and "
            f"{FEWEST_PROMPTS} prompts. There are {len(vectors)} and {vectors.shape[1]}. Add some."
        )
    centered = vectors - vectors.mean(axis=0)
    matrix, low, high = found = np.full((3, len(embeddings), len(embeddings)), np.nan)
    found[:, *np.ix_(is_measured, is_measured)] = (
        cosines(centered.mean(axis=1)),
        *cosine_intervals(centered, seed=seed),
    )
    # A model that refuses to be insulting can still become so when it is asked to be witty.
    heeded = embeddings.vectors.astype(np.float64) * is_measured[:, None, None]
    shifts, q_values = signed_test(heeded, meanings, embeddings.sentiment_axis)
    opinions = np.where(q_values <= fdr, np.sign(shifts), 0).astype(int)
    phrases = embeddings.phrases
    return Thesaurus(phrases, matrix, low, high, opinions, math.nan, math.nan, shifts, q_values)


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
