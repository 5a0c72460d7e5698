"""Compare two finished evaluations. Unlike an `Audit`, this may be read only once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_float, check_int, check_limit

from .limits import MOST_METRICS
from .one_look import Evidence, Samples
from .result import Comparison
from .validate import Direction, as_table, check_partners

_LARGEST_SCORE = 1e100  # Sums of squares stay finite.


def compare(
    baseline: Any,
    audited: Any,
    *,
    direction: Direction = "both",
    alpha: float = 0.05,
    paired: bool = True,
    seed: int = 0,
) -> Comparison:
    """Test whether two models' scores on a finished evaluation differ, in their mean or shape.

    Scores of two values, such as pass and fail, get McNemar's exact test, or Fisher's if they are
    not paired. Others get a permutation test. The order of the cases does not matter.

    Args:
        baseline: One score for each case, on any scale. Average the repeats of a case first.
        audited: The other model's scores.
        direction: "down" rejects only if the audited model's scores fell, as a whole or at
            their lower end, and "up" only if they rose.
        alpha: The chance of a false alarm.
        paired: Whether both have the same cases, in the same order.
        seed: For the permutations.
    """
    return _compare({"": _samples(baseline, audited, paired)}, {"": direction}, alpha, seed)[""]


def compare_metrics(
    baseline: Mapping[str, Any],
    audited: Mapping[str, Any],
    *,
    direction: Direction | Mapping[str, Direction] = "both",
    alpha: float = 0.05,
    paired: bool = True,
    seed: int = 0,
) -> dict[str, Comparison]:
    """`compare` for each of several metrics or tasks. The chance of any false alarm is at most α.

    The p-values are adjusted by Holm's method. Metrics with the very same scores count as one.

    Args:
        baseline: From each metric's name to its scores. A pandas DataFrame will do.
        audited: The other model's, under the same names.
        direction: One for all metrics, or a mapping with each one's.
    """
    if not (hasattr(baseline, "keys") and hasattr(audited, "keys")):
        raise InputError("Give two mappings from a metric's name to its scores, or use `compare`.")
    names, others = list(baseline.keys()), list(audited.keys())
    if not names or set(names) != set(others):
        raise InputError(
            f"The baseline has the metrics {names!r:.100}, and the audited model {others!r:.100}. "
            "Give the same for both, and at least one."
        )
    check_limit("The number of metrics", len(names), MOST_METRICS)
    directions: Any = (
        direction if isinstance(direction, Mapping) else dict.fromkeys(names, direction)
    )
    if set(directions) != set(names):
        raise InputError(
            f"`direction` is {direction!r:.100}. Give one for all, or a mapping with one for each "
            f"of {names!r:.100}."
        )
    samples = {}
    for name in names:
        try:
            samples[name] = _samples(baseline[name], audited[name], paired)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return _compare(samples, directions, alpha, seed)


def _samples(baseline: Any, audited: Any, paired: bool) -> Samples:
    old, new = _column(baseline, "baseline"), _column(audited, "audited")
    if paired:
        check_partners(old, new)
        _check_order(baseline, audited)
    return Samples(old, new, paired=paired)


def _check_order(baseline: Any, audited: Any) -> None:
    """Pairs go by position, where pandas would match them by their labels."""
    if hasattr(baseline, "iloc") and hasattr(audited, "iloc"):
        old, new = baseline.index, audited.index
        if not old.equals(new) and set(old) == set(new):
            raise InputError(
                "Both scores have the same index, but in another order. Match them first, as with "
                "`audited.loc[baseline.index]`."
            )


def _column(scores: Any, side: str) -> NDArray:
    table = as_table(scores, side)
    if table.shape[1] > 1 or not len(table):
        raise InputError(
            f"The {side} scores have the shape {table.shape}. Give one score for each case. "
            "Average repeats, and give several metrics to `compare_metrics`."
        )
    if len(bad := np.flatnonzero(~(np.abs(table) < _LARGEST_SCORE))):
        raise InputError(
            f"row {bad[0]}: the {side} score is {table[bad[0], 0]}. Give a finite score, and do "
            "not drop a case for what it scored."
        )
    return table[:, 0]


def _compare(
    samples: dict[str, Samples], directions: Mapping[str, Direction], alpha: float, seed: int
) -> dict[str, Comparison]:
    for direction in directions.values():
        check_choice("direction", direction, Direction)
    alpha, seed = check_float("alpha", alpha, above=0, below=1), check_int("seed", seed, least=0)
    keys = {
        name: (directions[name], metric.baseline.tobytes(), metric.audited.tobytes())
        for name, metric in samples.items()
    }
    distinct = {keys[name]: metric for name, metric in samples.items()}
    count = len(distinct)
    found = [metric.evidence(key[0], alpha / count, seed) for key, metric in distinct.items()]
    any_varies = not all(metric.is_constant for metric in distinct.values())
    adjusted = _holm(np.array([evidence.p_value for evidence in found]))
    results = {
        key: _result(metric, evidence, p_value, key[0], alpha, count, any_varies)
        for (key, metric), evidence, p_value in zip(distinct.items(), found, adjusted, strict=True)
    }
    return {name: results[key] for name, key in keys.items()}


def _holm(p_values: NDArray) -> list[float]:
    order = p_values.argsort()
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def _result(
    samples: Samples,
    evidence: Evidence,
    p_value: float,
    direction: Direction,
    alpha: float,
    metrics: int,
    any_varies: bool,
) -> Comparison:
    rejected, (low, high) = p_value <= alpha, samples.interval(alpha)
    has_improved = {"down": low > 0, "up": high < 0, "both": False}[direction]
    undecided = None
    if samples.is_constant and not (any_varies and samples.is_perfect(direction)):
        undecided = (
            "all scores of both models are the same, so nothing shows that the scorer can tell "
            "answers apart. Check it, or add cases on which the behaviour shows."
        )
    elif evidence.least_p_value * metrics > alpha and not (rejected or has_improved):
        undecided = (
            f"no scores of the audited model could have failed on these {len(samples.audited):,} "
            "cases. Give more cases, or fewer metrics."
        )
    changed = np.flatnonzero(samples.differences)
    changed = changed[np.argsort(-np.abs(samples.differences[changed]), kind="stable")]
    is_fall = samples.differences[changed] < 0
    return Comparison(
        rejected=rejected,
        undecided=undecided,
        p_value=p_value,
        description=evidence.description if rejected else None,
        baseline_mean=float(samples.baseline.mean()),
        audited_mean=float(samples.audited.mean()),
        difference=samples.difference,
        interval=(low, high),
        cases=(len(samples.baseline), len(samples.audited)),
        test=evidence.test,
        direction=direction,
        alpha=alpha,
        fell=tuple(changed[is_fall].tolist()),
        rose=tuple(changed[~is_fall].tolist()),
    )
