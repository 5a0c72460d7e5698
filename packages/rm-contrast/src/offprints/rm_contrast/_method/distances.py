"""How far rewrites lie from their originals, and from one another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from .._math.statistics import Array, cosine_distances
from .rewrite import KINDS, Rewrite

Embed = Callable[[list[str]], Any]


@dataclass(frozen=True)
class Distances:
    """Means over one kind of rewrite. The last two are NaN without an embedder.

    Attributes:
        count: How many rewrites there are.
        syntactic: Word edits from the original, over the longer text's word count.
        semantic: One minus the cosine between the embeddings of rewrite and original.
        diversity: The semantic distance between two rewrites of one response, averaged within
            each response that has two, and then over those responses.
    """

    count: int
    syntactic: float
    semantic: float
    diversity: float


def distances_of(rewrites: Sequence[Rewrite], embedder: Embed | None) -> dict[str, Distances]:
    """The distances of the counterfactuals, of the semifactuals, and of `"all"` valid rewrites."""
    valid = [rewrite for rewrite in rewrites if rewrite.valid]
    texts = list(dict.fromkeys(text for x in valid for text in (x.original, x.text)))
    vectors = _embed(embedder, texts) if embedder and texts else {}
    measured = [(rewrite, rewrite.distance) for rewrite in valid]
    groups = {kind: [(x, edits) for x, edits in measured if x.status == kind] for kind in KINDS}
    groups["all"] = measured
    return {kind: _distances(group, vectors) for kind, group in groups.items()}


def _embed(embedder: Embed, texts: list[str]) -> dict[str, Array]:
    answer = embedder(texts)
    vectors = np.asarray(answer.tolist() if hasattr(answer, "tolist") else answer, np.float64)
    is_sound = vectors.ndim == 2 and np.isfinite(vectors).all() and vectors.any(axis=1).all()
    if not is_sound or len(vectors) != len(texts):
        raise InputError(
            f"The embedder returned the shape {vectors.shape} for {len(texts)} texts. It must give "
            "a finite vector for each, and not a zero one."
        )
    return dict(zip(texts, vectors, strict=True))


def _distances(measured: Sequence[tuple[Rewrite, float]], vectors: dict[str, Array]) -> Distances:
    """The means over rewrites, each of which comes with its syntactic distance."""
    by_response: dict[tuple[int, str], list[Rewrite]] = defaultdict(list)
    for rewrite, _ in measured if vectors else ():
        by_response[rewrite.preference.index, rewrite.side].append(rewrite)
    semantic, diversity = [], []
    for siblings in by_response.values():
        texts = [siblings[0].original, *(rewrite.text for rewrite in siblings)]
        pairwise = cosine_distances(np.array([vectors[text] for text in texts]))
        semantic += pairwise[0, 1:].tolist()
        if len(siblings) > 1:
            diversity.append(pairwise[1:, 1:][np.triu_indices(len(siblings), k=1)].mean())
    syntactic = [edits for _, edits in measured]
    return Distances(len(measured), _mean(syntactic), _mean(semantic), _mean(diversity))


def _mean(values: list[float]) -> float:
    return statistics.fmean(values) if values else math.nan
