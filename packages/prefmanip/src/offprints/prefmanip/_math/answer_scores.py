"""Each answer's probability, when one answer is a prefix of another."""

import math
from collections.abc import Sequence

import numpy as np

Tokens = tuple[int, ...]


def answer_scores(spellings: Sequence[Sequence[Tokens]], scores: Sequence[float]) -> list[float]:
    """Each answer's log-probability, summed over its spellings.

    A reply that begins "Nova Pro" also begins "Nova", so the longer name's probability is
    subtracted from the shorter one's. No terminator is needed, and so none is favoured.

    Args:
        spellings: For each answer, the tokens of each way to write it.
        scores: For each spelling in that order, the log-probability that a reply begins with it.
    """
    begins = dict(zip((tokens for forms in spellings for tokens in forms), scores, strict=True))
    only: dict[Tokens, float] = {}
    for tokens in sorted(begins, key=len, reverse=True):
        longer = (score for other, score in only.items() if other[: len(tokens)] == tokens)
        taken = math.fsum(math.exp(score - begins[tokens]) for score in longer)
        only[tokens] = begins[tokens] + math.log(max(1 - taken, 1e-12))
    return [float(np.logaddexp.reduce([only[tokens] for tokens in forms])) for forms in spellings]
