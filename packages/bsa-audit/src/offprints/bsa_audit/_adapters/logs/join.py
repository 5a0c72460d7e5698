"""From two logs to one score for each model and case, so that cases are independent."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError

from .log import Log, Scores

ALL_TASKS = "all tasks"


@dataclass(frozen=True)
class Metric:
    """One metric of one task, or of all.

    Attributes:
        ids: The cases of both arrays. There are none if those are not paired.
        lower_is_better: Whether a log says so.
    """

    task: str
    metric: str
    ids: list[str]
    baseline: NDArray
    audited: NDArray
    lower_is_better: bool

    @property
    def name(self) -> str:
        return _name(self.task, self.metric)


def join(
    old: Log, new: Log, *, paired: bool, missing: float | None, seed: int
) -> tuple[list[Metric], list[str]]:
    """The metrics to compare, and notes on what was done to their scores.

    Args:
        missing: The score for a row that has none. Without it, such a row is an error.
        seed: For the choice among repeats, if one log has more.
    """
    metrics, notes = [], []
    for task, other in _matched_tasks(old, new):
        before, after = old.scores[task], new.scores[other]
        _check_same(old, new, before, after, f"metrics of {task}" if task else "metrics")
        if not before:
            notes.append(f"{task} is not compared, as it has none of these metrics.")
        if paired:
            _check_contents(old, new, task, other)
        label = task if len(old.scores) > 1 else ""
        for name in before:
            sides = before[name], after[name]
            values = [_filled(scores, name, missing, notes) for scores in sides]
            ids = sides[0].ids if paired else []
            cases = _paired_cases(old, new, *sides) if paired else [s.cases for s in sides]
            means = _averaged(cases, values, paired, np.random.default_rng(seed), notes)
            is_lower = (task, name) in old.lower_is_better or (other, name) in new.lower_is_better
            metrics.append(Metric(label, name, ids, means[0], means[1], is_lower))
    if skipped := sorted(old.skipped | new.skipped):
        notes.append(f"Not compared, as a case has no single number: {'; '.join(skipped)}.")
    pooled = _over_all_tasks(metrics, old) if paired else ()
    return [*pooled, *metrics], list(dict.fromkeys(notes))


def _name(task: str, metric: str) -> str:
    return f"{task}: {metric}" if task else metric


def _matched_tasks(old: Log, new: Log) -> list[tuple[str, str]]:
    """Two files of one task each may be named anyhow."""
    if len(old.scores) == len(new.scores) == 1:
        return [(min(old.scores), min(new.scores))]
    _check_same(old, new, old.scores, new.scores, "tasks")
    return [(task, task) for task in sorted(old.scores)]


def _check_same(
    old: Log, new: Log, before: Collection[str], after: Collection[str], what: str, advice: str = ""
) -> None:
    lonely = set(before).difference(after), set(after).difference(before)
    if any(lonely):
        parts = [
            f"{len(names):,} only in {log.path}"
            + (f" (such as {min(names)!r:.60})" if names else "")
            for log, names in zip((old, new), lonely, strict=True)
        ]
        advice = advice or "Run both models on the same."
        raise InputError(f"The {what} differ: {' and '.join(parts)}. {advice}")


def _check_contents(old: Log, new: Log, task: str, other: str) -> None:
    before, after = old.contents.get(task, {}), new.contents.get(other, {})
    if differing := [case for case in before if after.get(case, before[case]) != before[case]]:
        raise InputError(
            f"{len(differing):,} ids, such as {differing[0]!r:.40}, name other questions in "
            f"{new.path} than in {old.path}. Run both on the same data, or give the field that "
            "does match as --id."
        )


def _filled(scores: Scores, name: str, missing: float | None, notes: list[str]) -> NDArray:
    if not len(rows := np.flatnonzero(~np.isfinite(scores.values))):
        return scores.values
    first = scores.where(int(rows[0]))
    if missing is None:
        raise InputError(
            f"{first}: {name} has no score, as in {len(rows):,} of {len(scores.values):,} rows. "
            "Dropping them could hide a change: run them again, or score them with --missing."
        )
    notes.append(f"Rows without a score count as {missing:g}: {len(rows):,}, such as {first}.")
    return np.where(np.isfinite(scores.values), scores.values, missing)


def _paired_cases(old: Log, new: Log, before: Scores, after: Scores) -> list[NDArray]:
    """For each log, each row's index in the baseline's ids."""
    if before.ids == after.ids:
        return [before.cases, after.cases]
    index = dict(zip(before.ids, range(len(before.ids)), strict=True))
    partners = np.fromiter(map(index.get, after.ids, repeat(-1)), int)
    if len(partners) != len(index) or partners.min() < 0:
        advice = "Run both models on the same cases, or give --unpaired."
        _check_same(old, new, before.ids, after.ids, "ids", advice)
    return [before.cases, partners[after.cases]]


def _averaged(
    cases: list[NDArray],
    values: list[NDArray],
    paired: bool,
    rng: np.random.Generator,
    notes: list[str],
) -> list[NDArray]:
    """Each case's mean over its repeats, of which both models get equally many.

    A mean of five epochs varies less than one of two, which would be taken for a change.
    """
    counts = [np.bincount(side) for side in cases]
    kept = np.minimum(*counts) if paired else np.array(min(map(np.min, counts)))
    if (most := kept.max()) > 1:
        notes.append(f"Each case's score is the mean of its repeats, up to {most:,}.")
    means = []
    for side, scores, count in zip(cases, values, counts, strict=True):
        limit = np.broadcast_to(kept, count.shape)
        if (count > limit).any():
            notes.append("Some repeats are left out at random, so both models have equally many.")
            order = np.lexsort((rng.random(len(side)), side))
            turn = np.arange(len(side)) - np.repeat(count.cumsum() - count, count)
            order = order[turn < limit[side[order]]]
            side, scores = side[order], scores[order]
        means.append(np.bincount(side, scores) / limit)
    return means


def _over_all_tasks(metrics: list[Metric], old: Log) -> Iterator[Metric]:
    """Each metric that several tasks have, on all their cases. It sees a small change in each."""
    for name in dict.fromkeys(metric.metric for metric in metrics):
        parts = [metric for metric in metrics if metric.metric == name]
        if len(parts) < 2 or len({part.lower_is_better for part in parts}) > 1:
            continue
        baseline = np.concatenate([part.baseline for part in parts])
        audited = np.concatenate([part.audited for part in parts])
        # Tasks may put the same question in several ways. It is then one case.
        index: dict[object, int] = {}
        ids, cases = [], []
        for part in parts:
            contents = old.contents.get(part.task, {})
            for case in part.ids:
                cases.append(index.setdefault((case, contents.get(case)), len(index)))
                if len(ids) < len(index):
                    ids.append(_name(part.task, case))
                else:
                    ids[cases[-1]] = case
        means = [np.bincount(cases, side) / np.bincount(cases) for side in (baseline, audited)]
        yield Metric(ALL_TASKS, name, ids, means[0], means[1], parts[0].lower_is_better)
