"""What the commands print and store."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, draw_figures, finish
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv

from .._method.mechanism import Mechanism, Release
from .plot import draw_plan, draw_release

if TYPE_CHECKING:
    from .._method.audit import Audit


_STACK = ["offprints-poset-knorm"]
PLAN, AUDIT, DEMO = (Format(f"poset-knorm/{name}", 1, _STACK) for name in ("plan", "audit", "demo"))
# The time at which a release ended would tell how many rows it read.
RELEASE = Format("poset-knorm/release", 1, _STACK, is_dated=False)
MECHANISMS = {
    "poset": "This mechanism",
    "split": "ε split over the unrelated parts",
    "linf": "K-norm noise on a cube (ℓ∞)",
    "laplace": "Laplace noise",
}
_HIDDEN = {"add_remove": "whether a person is in the data", "replace": "what a person's rows say"}


def _terms(mechanism: Mechanism) -> dict[str, Any]:
    names = ("epsilon", "neighbours", "max_records", "method", "dropped")
    return {name: getattr(mechanism, name) for name in names} | {"implies": mechanism.poset.implies}


def _guarantee(mechanism: Mechanism) -> str:
    rows = "one row" if mechanism.max_records == 1 else f"up to {mechanism.max_records} rows"
    lines = [
        f"ε = {mechanism.epsilon:g} hides {_HIDDEN[mechanism.neighbours]}, with {rows} a person.",
        f"The sampler is exact ({mechanism.method}).",
    ]
    if mechanism.dropped:
        pairs = "; ".join(f"{u} implies {v}" for u, v in mechanism.dropped)
        lines.append(f"The noise makes no use of: {pairs}.")
    return "\n".join(lines)


def report_plan(mechanism: Mechanism, level: float, out: Path | None, *, as_json: bool) -> None:
    """Show each count's margin, and the error beside other mechanisms."""
    plan, count = mechanism.plan(level), len(mechanism.poset)
    data = _terms(mechanism) | asdict(plan)
    margins = [*plan.margins.items(), ("(all records)", plan.total_margin)]
    margin_table = Table(
        ("Answer", f"{level * 100:g}% within"),
        [(name, f"± {margin:,}") for name, margin in margins],
        title=_guarantee(mechanism),
    )
    errors, ours = plan.squared_errors, plan.squared_errors["poset"]
    best = min(errors, key=errors.__getitem__)
    is_better = errors[best] < ours - 3 * plan.standard_error
    error_table = Table(
        ("Same guarantee", "Typical error of a count", "Squared error, times ours"),
        [
            (MECHANISMS[name], f"{math.sqrt(error / count):,.1f}", f"{error / ours:.2f}")
            for name, error in errors.items()
            if ours
        ],
        footer=f"{MECHANISMS[best]} would do better here." if is_better else "",
    )
    figures = {"plan.png": partial(draw_plan, mechanism=mechanism, plan=plan)}
    finish(PLAN, data, [margin_table, error_table], out=out, as_json=as_json, figures=figures)


def report_release(
    mechanism: Mechanism,
    release: Release,
    level: float,
    reading: dict[str, Any],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Show and save the noisy counts. Nothing but `release` comes from the private data."""
    intervals, consistent = release.intervals(level), release.consistent()
    header = ("element", "count", "low", "high", "consistent")
    rows = [(e, count, *intervals[e], consistent[e]) for e, count in release.counts.items()]
    counts = [dict(zip(header, row, strict=True)) for row in rows]
    data = _terms(mechanism) | reading | {"level": level, "total": release.total, "counts": counts}
    table = Table(
        ("Answer", "Count", f"{level * 100:g}% interval", "Consistent"),
        [(e, f"{n:,}", f"{low:,} to {high:,}", f"{c:,}") for e, n, low, high, c in rows],
        title=_guarantee(mechanism),
        footer=f"There are about {max(release.total, 0):,} records.",
    )
    try:
        if out:
            RELEASE.write(out / "release.json", data)
            write_csv(out / "release.csv", header, rows)
            draw = partial(draw_release, poset=mechanism.poset, release=release, level=level)
            draw_figures(out, {"release.png": draw}, package="poset-knorm")
    finally:  # Its ε is spent, so a release is printed even if it could not be saved.
        finish(RELEASE, data, [table], out=None, as_json=as_json)


def p_value_text(audit: "Audit") -> str:
    return f"{audit.p_value:.2g}" if audit.p_value > 1e-300 else "under 1e-300"


def report_audit(audit: "Audit", epsilon: float, out: Path | None, *, as_json: bool) -> None:
    """Show a sampler's test for bias."""
    data = asdict(audit) | {"epsilon": epsilon if audit.privacy_loss else None}
    rows = [
        ("Simplices", f"{audit.simplices:,}"),
        ("Draws", f"{audit.draws:,}"),
        ("Chi-square p-value", p_value_text(audit)),
    ]
    if audit.privacy_loss:
        rows += [
            ("Total variation from uniform", f"{audit.total_variation:.3f}"),
            ("Largest chance over smallest", f"{audit.ratio:.3g}"),
            (f"Privacy loss at ε = {epsilon:g}", "{:.3f} to {:.3f}".format(*audit.privacy_loss)),
        ]
    verdict = "Biased: its noise is not ε-private." if audit.biased else "No bias was found."
    table = Table(("Sampler", audit.sampler), rows, footer=verdict)
    finish(AUDIT, data, [table], out=out, as_json=as_json)
