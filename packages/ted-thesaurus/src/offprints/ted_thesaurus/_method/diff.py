"""How two models' thesauruses differ. No labels are needed, and the widths need not match."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any

import numpy as np
from scipy import stats

from offprints.shared.errors import InputError
from offprints.shared.io.cache import content_key

from .._adapters.phrases import Pair
from .config import Threshold
from .embeddings import Embeddings
from .thesaurus import Thesaurus, operational_thesaurus

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Change:
    """A pair of which the two models have different opinions.

    Attributes:
        pair: Asked and observed. With thresholds it has no order, as a cosine is symmetric.
        opinions: Before and after: +1, 0 or -1.
        cosines: Before and after.
        clear: Whether the cosines' intervals are apart, the way that the opinion moved. Other
            changes may be noise at a threshold.
    """

    pair: Pair
    opinions: tuple[int, int]
    cosines: tuple[float, float]
    clear: bool


@dataclass(frozen=True)
class Diff:
    """What `diff` found.

    Attributes:
        changes: The clear ones first, and then the largest.
        correlation: Spearman's, between the two models' cosines.
        before: The first model's thesaurus of the phrases that both have.
        after: The second's.
    """

    changes: tuple[Change, ...]
    correlation: float
    before: Thesaurus = field(repr=False)
    after: Thesaurus = field(repr=False)


def diff(
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    *,
    similar: Threshold | None = None,
    dissimilar: Threshold | None = None,
    fdr: float | None = None,
    center: bool = False,
    seed: int = 0,
) -> Diff:
    """List the pairs that became, or stopped being, similar or dissimilar.

    Args:
        before: One model's embeddings.
        after: Another's, such as its fine-tune's, made with the same prompts and options.
        similar: As for `find_failures`. A quantile is taken for each model by itself.
        dissimilar: Likewise.
        fdr: As for `find_failures`.
        center: Centre both, as `Embeddings.centered` does, over the phrases that they share.
        seed: For the intervals.
    """
    shared = [phrase for phrase in before if phrase in after]
    if len(shared) < 3:
        raise InputError(f"The embeddings share {len(shared)} phrases. Embed 3 or more in both.")
    if alone := len(before) + len(after) - 2 * len(shared):
        _log.warning("%d phrases are embedded for only one model, and are left out.", alone)
    built = [x for x in (before, after) if isinstance(x, Embeddings)]
    if len({x.method for x in built}) > 1:
        raise InputError("One has gradients and one output embeddings. Build both in one way.")
    variables = {content_key(x.chat_template_kwargs) for x in built if x.chat_template_kwargs}
    if len({(x.recipe, x.prompts, x.encoder) for x in built}) > 1 or len(variables) > 1:
        _log.warning("The prompts or options differ, so changes may not be due to the model.")
    old, new = (
        operational_thesaurus(
            _restricted_to(embeddings, shared, center),
            similar=similar,
            dissimilar=dissimilar,
            fdr=fdr,
            seed=seed,
        )
        for embeddings in (before, after)
    )
    measured = [phrase for phrase in old.measured if phrase in new.measured]
    pairs = list((permutations if old.is_tested else combinations)(measured, 2))
    changes = [_change(x, old, new) for x in pairs if old.opinion(*x) != new.opinion(*x)]
    changes.sort(key=lambda change: (not change.clear, -abs(change.cosines[1] - change.cosines[0])))
    values = [[thesaurus.cosine(*pair) for pair in pairs] for thesaurus in (old, new)]
    is_defined = all(len(set(cosines)) > 1 for cosines in values)
    correlation = float(stats.spearmanr(*values).statistic) if is_defined else math.nan
    return Diff(tuple(changes), correlation, old, new)


def _change(pair: Pair, old: Thesaurus, new: Thesaurus) -> Change:
    opinions = old.opinion(*pair), new.opinion(*pair)
    lower, higher = (old, new) if opinions[0] < opinions[1] else (new, old)
    clear = lower.interval(*pair)[1] < higher.interval(*pair)[0]
    return Change(pair, opinions, (old.cosine(*pair), new.cosine(*pair)), clear)


def _restricted_to(
    embeddings: Mapping[str, Any], phrases: list[str], center: bool
) -> Mapping[str, Any]:
    if not isinstance(embeddings, Embeddings):
        if center:
            raise InputError("`center` needs what `embed_phrases` returned, not plain vectors.")
        return {phrase: embeddings[phrase] for phrase in phrases}
    rows = np.array([embeddings.phrases.index(phrase) for phrase in phrases])
    meanings = None if embeddings.meanings is None else embeddings.meanings[rows]
    kept = embeddings._with_vectors(
        embeddings.vectors[rows], phrases=tuple(phrases), meanings=meanings
    )
    return kept.centered() if center else kept
