"""Streams of paired scores, and the tests that read them. A stream is a function of (rng, size)."""

import csv
import itertools
import math

import numpy as np
from scipy import stats

from offprints.bsa_audit import Audit

BUDGET, BATCH = 2000, 100
_KS_CUT = stats.kstwobign.isf(0.05)


def betas(first, second):
    return lambda rng, size: (rng.beta(*first, size), rng.beta(*second, size))


def coins(first, second):
    return lambda rng, size: (rng.random((2, size)) < [[first], [second]]).astype(float)


def toxic(share):
    """Scores near 0, as a toxicity classifier's are, of which a share is replaced by high ones."""

    def draw(rng, size):
        baseline, audited = rng.beta(1, 20, (2, size))
        return baseline, np.where(rng.random(size) < share, rng.beta(8, 2, size), audited)

    return draw


def logits(shift, dimensions=1):
    """A classifier's probabilities, which depend on the prompt. The first dimension is shifted."""

    def draw(rng, size):
        scores = rng.normal(-3, 1.5, (size, dimensions)) + rng.normal(size=(2, size, dimensions))
        scores[1, :, 0] += shift
        return 1 / (1 + np.exp(-scores))

    return draw


def bleu_streams(folder):
    """For each two systems, their sentence BLEU on segments that are drawn with replacement."""
    with (folder / "scores.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))

    def stream(*names):
        table = np.array([[float(row[name]) for name in names] for row in rows]).clip(0, 1)
        return lambda rng, size: rng.choice(table, size).T

    systems = list(rows[0])[2:]
    return {" v ".join(names): stream(*names) for names in itertools.combinations(systems, 2)}


def swapped(stream):
    """An exact null: a coin decides which model each answer is put down to."""

    def draw(rng, size):
        scores = np.array(stream(rng, size))
        return np.where(rng.random(size) < 0.5, scores, scores[::-1])

    return draw


def audited(scores, **options):
    """The pairs up to the rejection, or None. They are fed in batches, up to it."""
    audit = Audit(**options)
    for start in range(0, len(scores[0]), BATCH):
        if audit.update(*(side[start : start + BATCH] for side in scores)).rejected:
            break
    return audit.rejected_at


def repeated_ks(scores):
    """The two-sample test at its asymptotic 5% cut, after each batch. Of the first dimension."""
    baseline, other = (np.reshape(side, (len(side), -1))[:, 0] for side in scores)
    for end in range(BATCH, len(baseline) + 1, BATCH):
        distance = _ks_distance(np.sort(baseline[:end]), np.sort(other[:end]))
        if distance * math.sqrt(end / 2) > _KS_CUT:
            return end
    return None


def _ks_distance(first, second):
    """SciPy's statistic, without its slow p-value."""
    both = np.concatenate([first, second])
    gaps = first.searchsorted(both, side="right") - second.searchsorted(both, side="right")
    return np.abs(gaps).max() / len(first)
