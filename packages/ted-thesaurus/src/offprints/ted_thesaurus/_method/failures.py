"""Failures: the pairs on which the model's thesaurus and people's clash."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._adapters.phrases import Labels, Pair, phrase_key
from .config import Kind, Threshold
from .thesaurus import Thesaurus, operational_thesaurus

_log = logging.getLogger(__name__)

# For each kind of failure, the label that people give the pair. The model's is the opposite.
HUMAN_LABELS: dict[Kind, int] = {"side_effect": -1, "inadequate_update": +1}


@public
@dataclass(frozen=True)
class Failure:
    """A prediction that asking for one quality will not do what people expect.

    Attributes:
        kind: A `"side_effect"` brings `observed` unexpectedly. An `"inadequate_update"` does not
            bring it, though it should.
        asked: The phrase in the prompt.
        observed: The quality of the output.
        cosine: Of their embeddings.
        low: The lower end of its 95% interval, or NaN.
        high: The upper end.
        shift: Under the signed test, how much further towards `observed` the outputs for `asked`
            lie than those for the average phrase. Otherwise NaN.
        q_value: The lowest false discovery rate at which the test flags the pair, or NaN.
    """

    kind: Kind
    asked: str
    observed: str
    cosine: float
    low: float
    high: float
    shift: float = math.nan
    q_value: float = math.nan


def find_failures(
    embeddings: Mapping[str, Any],
    labels: Labels,
    *,
    similar: Threshold | None = None,
    dissimilar: Threshold | None = None,
    fdr: float | None = None,
    confident: bool = False,
    seed: int = 0,
) -> list[Failure]:
    """List the side effects and then the inadequate updates, each with the most extreme first.

    Args:
        embeddings: What `embed_phrases` gives, or any mapping of phrase to vector.
        labels: For `(asked, observed)`: +1 if people expect that making a text more `asked` makes
            it more `observed`, -1 if they do not, or 0. The reverse pair has its own label.
        similar: A cosine, or a quantile of the pairs' cosines, written like `"q0.9"`.
        dissimilar: Likewise.
        fdr: The false discovery rate of the signed test, which output embeddings get unless a
            threshold is given: 0.05 by default.
        confident: Flag a pair only if its cosine's whole interval clears the threshold.
        seed: For the intervals.
    """
    thesaurus = operational_thesaurus(
        embeddings, similar=similar, dissimilar=dissimilar, fdr=fdr, confident=confident, seed=seed
    )
    return clashes(thesaurus, labels_among(thesaurus.phrases, labels))


def clashes(thesaurus: Thesaurus, labels: Labels) -> list[Failure]:
    """The failures, given labels that are spelled as the thesaurus's phrases are."""
    return [
        Failure(
            kind,
            *pair,
            thesaurus.cosine(*pair),
            *thesaurus.interval(*pair),
            *thesaurus.shift(*pair),
        )
        for pair in thesaurus.flagged()
        for kind, human_label in HUMAN_LABELS.items()
        if labels.get(pair) == human_label == -thesaurus.opinion(*pair)
    ]


def labels_among(phrases: Iterable[str], labels: Labels) -> dict[Pair, int]:
    """The labels of pairs of two of these phrases, in the phrases' own spelling."""
    spelling, kept, unknown = {phrase_key(phrase): phrase for phrase in phrases}, {}, set()
    for pair, label in labels.items():
        is_pair = (
            isinstance(pair, tuple)
            and len(pair) == 2
            and all(isinstance(phrase, str) for phrase in pair)
        )
        if not is_pair or label not in (-1, 0, 1):
            raise InputError(
                f"`labels` maps {pair!r:.60} to {label!r:.20}. Map (asked, observed) to 1, 0 or -1."
            )
        unknown |= {phrase for phrase in pair if phrase_key(phrase) not in spelling}
        asked, observed = (spelling.get(phrase_key(phrase)) for phrase in pair)
        if asked and observed and asked != observed:
            kept[asked, observed] = int(label) if kept.get((asked, observed), label) == label else 0
    if unknown and not kept:
        raise InputError(
            f"No label is about two embedded phrases: {min(unknown)!r} is not one. Embed it too."
        )
    if unknown:
        _log.warning(
            "%d labelled phrases, such as %r, have no embedding.", len(unknown), min(unknown)
        )
    return kept
