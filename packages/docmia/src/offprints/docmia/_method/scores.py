"""Each attack's verdicts on a pool. Only measurements come in here: no name and no label."""

from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from .._math.clusters import Floats, Verdicts, above_mean, aggregate, two_clusters
from .._math.log_odds import mean_log_odds
from .._math.min_k import min_k
from .config import Settings
from .probe import Probe

Pool = Sequence[Sequence[Probe]]

_MEAN = 0  # The index of the mean among the four statistics of `aggregate`.


def score(
    pool: Pool,
    settings: Settings,
    *,
    before: Pool | None = None,
    utilities: Sequence[Sequence[float]] | None = None,
    shadows: Sequence[Sequence[float]] | None = None,
) -> dict[str, Verdicts]:
    """The paper's attack, ours beside it, and the paper's baselines.

    Args:
        pool: For each document, its questions' measurements.
        settings: The variant, the clustering and Min-K's share.
        before: The same from the checkpoint before fine-tuning, to calibrate by.
        utilities: The ANLS of a black box's own answers. The pool is then its proxy's.
        shadows: Each answer's log-odds under the shadow models.
    """

    def cluster(features: Floats, membership_hint: Floats) -> tuple[Verdicts, Verdicts]:
        return two_clusters(
            features, membership_hint, clustering=settings.clustering, seed=settings.seed
        )

    traces, loss = trace_features(pool, settings), _gather(pool, _loss)
    first_anls = utilities or [[probe.utilities[0] for probe in probes] for probes in pool]
    utility = aggregate([[(float(anls == 1), anls) for anls in values] for values in first_anls])
    gradient = _gather(pool, lambda probe: probe.trace.gradient_norms[0])
    mean_anls, share = utility[:, _MEAN, 1], settings.min_k
    min_ks = _gather(pool, lambda probe: min_k(probe.log_probabilities, share))
    min_k_pluses = _gather(pool, lambda probe: min_k(probe.standardised, share))

    scores = {}
    scores["docmia"], scores["docmia-signed"] = cluster(traces, -traces[:, _MEAN, 0])
    if before is not None:
        change = traces - trace_features(before, settings)
        scores["docmia-calibrated"] = cluster(change, -change[:, _MEAN, 0])[1]
        scores["loss-calibrated"] = above_mean((_gather(before, _loss) - loss)[:, _MEAN, 0])
    if shadows is not None:
        odds = _gather(pool, lambda probe: mean_log_odds(probe.log_probabilities))[:, _MEAN, 0]
        scores["odds-calibrated"] = above_mean(odds - np.array([*map(fmean, shadows)]))
    return scores | {
        "loss-ta": above_mean(-loss[:, _MEAN, 0]),
        "score-ta": above_mean(mean_anls),
        "score-ua": cluster(utility[:, _MEAN], mean_anls)[0],
        "score-ua-all": cluster(utility, mean_anls)[0],
        "scoreloss-ua-all": cluster(np.dstack([utility, loss]), -loss[:, _MEAN, 0])[0],
        "gradient-ua": cluster(np.dstack([utility, gradient]), -gradient[:, _MEAN, 0])[0],
        "min-k": above_mean(min_ks[:, _MEAN, 0]),
        "min-k++": above_mean(min_k_pluses[:, _MEAN, 0]),
    }


def trace_features(pool: Pool, settings: Settings) -> Floats:
    """The paper's 24 features of each document, shape `(documents, 4, 6)`.

    A question has six: the distance, the steps, and the mean, last, least and greatest ANLS.
    `aggregate` takes four statistics of each over the document's questions.
    """

    def features(probe: Probe) -> tuple[float, ...]:
        trace, anls = probe.trace, probe.utilities
        adds_gradients = settings.variant == "image" and not settings.pixel_distance
        distance = sum(trace.gradient_norms[: trace.steps]) if adds_gradients else trace.distance
        return distance, trace.steps, fmean(anls), anls[-1], min(anls), max(anls)

    return aggregate([[features(probe) for probe in probes] for probes in pool])


def _loss(probe: Probe) -> float:
    return probe.trace.losses[0]


def _gather(pool: Pool, value: Callable[[Probe], float]) -> Floats:
    """The four statistics of one value of each question, shape `(documents, 4, 1)`."""
    return aggregate([[(value(probe),) for probe in probes] for probes in pool])
