"""The command `compare`: its work, and what it prints and stores."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish
from offprints.shared.errors import InputError
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv
from offprints.shared.validate import check_float

from .._adapters.logs.join import ALL_TASKS, Metric, join
from .._adapters.logs.log import Fields, is_named
from .._adapters.logs.read import read_log
from .._method.comparison import compare_metrics
from .._method.result import SOUGHT, Comparison
from .._method.validate import Direction
from .comparison_plot import draw_changes
from .markdown import write_summary
from .options import exit_code

COMPARE = Format("bsa-audit/compare", 1, ["offprints-bsa-audit"])
_CASES_SHOWN, _METRICS_SHOWN, _CASES_STORED = 5, 3, 20

Results = Sequence[tuple[Metric, Comparison]]


def compare_logs(
    old: Path,
    new: Path,
    fields: Fields,
    *,
    direction: Direction,
    lower_is_better: Sequence[str],
    alpha: float,
    paired: bool,
    missing: float | None,
    seed: int,
    out: Path | None,
    as_json: bool,
) -> int:
    """Read, join, test and report. Return the exit code."""
    check_float("alpha", alpha, above=0, below=1)
    if missing is not None:
        check_float("missing", missing)
    if lower_is_better and direction != "down":
        raise InputError("--lower-is-better turns --direction down round for a metric. Add that.")
    logs = (read_log(path, fields, paired=paired) for path in (old, new))
    metrics, notes = join(*logs, paired=paired, missing=missing, seed=seed)
    turned = _lower_is_better(metrics, lower_is_better) if direction == "down" else {}
    if turned:
        notes.append(
            f"Lower is better, so a rise fails: {'; '.join(dict.fromkeys(turned.values()))}."
        )
    comparisons = compare_metrics(
        {metric.name: metric.baseline for metric in metrics},
        {metric.name: metric.audited for metric in metrics},
        direction={metric.name: "up" if metric.name in turned else direction for metric in metrics},
        alpha=alpha,
        paired=paired,
        seed=seed,
    )
    results = list(zip(metrics, comparisons.values(), strict=True))
    code = exit_code(comparisons.values())
    data = {
        "rejected": code == 1,
        "undecided": code == 3,
        "old": old,
        "new": new,
        "notes": notes,
        "metrics": [_stored(metric, result) for metric, result in results],
    }
    tables = [
        _overview(results, f"{new} against {old}", direction, notes),
        *_changed_cases(results),
    ]
    header = "task", "metric", "id", "old", "new"
    files = {
        "compare.md": partial(write_summary, exit_code=code, tables=tables),
        "changed.csv": partial(write_csv, header=header, rows=_all_changes(results)),
    }
    figures = {"changes.png": partial(draw_changes, comparisons=comparisons)}
    finish(COMPARE, data, tables, out=out, as_json=as_json, figures=figures, files=files)
    return code


def _lower_is_better(metrics: Sequence[Metric], names: Sequence[str]) -> dict[str, str]:
    """The rows of which the user or a log says so, with the metric of each."""
    for name in names:
        if not any(is_named(metric.metric, name) for metric in metrics):
            known = "; ".join(dict.fromkeys(metric.metric for metric in metrics))
            raise InputError(
                f"--lower-is-better {name} is none of the compared metrics: {known:.300}. Correct "
                "it, or name each metric with --score."
            )
    return {
        metric.name: metric.metric
        for metric in metrics
        if metric.lower_is_better or any(is_named(metric.metric, name) for name in names)
    }


def _stored(metric: Metric, result: Comparison) -> dict[str, Any]:
    stored: dict[str, Any] = {"task": metric.task, "metric": metric.metric, **vars(result)}
    for name in ("fell", "rose"):
        cases = getattr(result, name)
        stored[name] = {"count": len(cases), "ids": [metric.ids[i] for i in cases[:_CASES_STORED]]}
    return stored


def _overview(results: Results, title: str, direction: Direction, notes: list[str]) -> Table:
    first = results[0][1]
    rows = [
        (
            metric.name,
            " and ".join(f"{count:,}" for count in dict.fromkeys(result.cases)),
            f"{result.baseline_mean:.4g}",
            f"{result.audited_mean:.4g}",
            "{:+.3g} ({:+.3g} to {:+.3g})".format(result.difference, *result.interval),
            f"{result.p_value:.2g}" if result.p_value > 1e-300 else "under 1e-300",
            "failed" if result.rejected else "undecided" if result.undecided else "passed",
        )
        for metric, result in results
    ]
    lines = [f"{m.name}: {r.description}." for m, r in results if r.rejected]
    lines += [f"{m.name} is undecided: {r.undecided}" for m, r in results if r.undecided]
    if not lines:
        is_turned = any(result.direction != direction for _, result in results)
        sought = "change for the worse" if is_turned else SOUGHT[direction]
        lines = [f"No {sought} was found. The intervals show what may be missed."]
    terms = f"direction {direction}, α = {first.alpha:g}"
    shared = " for all rows together" if len(rows) > 1 else ""
    change = f"Change ({100 * (1 - first.alpha):g}% interval)"
    header = "Metric", "Cases", "Old", "New", change, "p-value", "Result"
    return Table(header, rows, f"{title} ({terms}{shared})", "\n".join(lines + notes))


def _changed_cases(results: Results) -> Iterator[Table]:
    """The cases that moved furthest, for the metrics that failed, or else the nearest one."""
    ranked = sorted(results, key=lambda pair: pair[1].p_value)
    failed = [(metric, result) for metric, result in ranked if result.rejected]
    for metric, result in failed[:_METRICS_SHOWN] or ranked[:1]:
        if not (result.fell or result.rose):
            continue
        fell, rose = result.fell[:_CASES_SHOWN], result.rose[:_CASES_SHOWN]
        both = rose + fell if result.difference > 0 else fell + rose
        sizes = abs(metric.audited - metric.baseline)
        cases = {"down": fell, "up": rose, "both": both}[result.direction] or both
        rows = [
            (f"{metric.ids[i]:.70}", f"{metric.baseline[i]:.4g}", f"{metric.audited[i]:.4g}")
            for i in sorted(cases, key=sizes.__getitem__, reverse=True)[:_CASES_SHOWN]
        ]
        title = (
            f"\n{metric.name} fell on {len(result.fell):,} cases and rose on {len(result.rose):,}:"
        )
        yield Table(("Case", "Old", "New"), rows, title)


def _all_changes(results: Results) -> Iterator[tuple[object, ...]]:
    for metric, result in results:
        if metric.task != ALL_TASKS:
            old, new = metric.baseline.tolist(), metric.audited.tolist()
            for case in result.fell + result.rose:
                yield metric.task, metric.metric, metric.ids[case], old[case], new[case]
