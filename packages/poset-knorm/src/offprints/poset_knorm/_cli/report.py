"""What the commands print and store."""

import math
from collections.abc import Hashable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offprints.shared.cli.report import Table, draw_figures, finish
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv

from .._method.mechanism import Mechanism
from .._method.result import Release
from .plot import draw_groups, draw_plan, draw_release

if TYPE_CHECKING:
    from .._method.audit import Audit


_STACK = ["offprints-poset-knorm"]
AUDIT, DEMO = (Format(f"poset-knorm/{name}", 1, _STACK) for name in ("audit", "demo"))
PLAN = Format("poset-knorm/plan", 2, _STACK)
# The time at which a release ended would tell how many rows it read.
RELEASE = Format("poset-knorm/release", 2, _STACK, is_dated=False)
MECHANISMS = {
    "poset": "K-norm noise on the poset",
    "histogram": "A histogram of the valid records, summed",
    "split": "ε split over the poset's parts",
    "linf": "K-norm noise on a cube (ℓ∞)",
    "laplace": "Laplace noise",
}
_HIDDEN = {"add_remove": "whether a person is in the data", "replace": "what a person's rows say"}


def _terms(mechanism: Mechanism) -> dict[str, Any]:
    names = ("epsilon", "neighbours", "max_records", "by", "chosen", "method", "dropped")
    return {name: getattr(mechanism, name) for name in names} | {"implies": mechanism.poset.implies}


def _guarantee(mechanism: Mechanism) -> str:
    count = mechanism.max_records
    records = "one record" if count == 1 else f"up to {count} records"
    hidden = _HIDDEN[mechanism.neighbours]
    lines = [
        f"ε = {mechanism.epsilon:g} hides {hidden}, with {records} a person.",
        f"{MECHANISMS[mechanism.chosen]}. The sampler is exact ({mechanism.method}).",
    ]
    if mechanism.groups:
        lines.append(f"That ε is spent once, for all groups of {mechanism.by} together.")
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
    errors, ours = plan.squared_errors, plan.squared_errors[plan.chosen]
    best = min(errors, key=errors.__getitem__)
    is_better = errors[best] < ours - 3 * plan.standard_error * (plan.chosen == "poset")
    error_table = Table(
        ("Same guarantee", "Typical error of a count", "Squared error, times the chosen"),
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
    releases: dict[Hashable, Release],
    level: float,
    reading: dict[str, Any],
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Show and save the noisy counts. Nothing but `releases` comes from the private data.

    Without groups, the one release has the key None.
    """
    header = ("element", "count", "low", "high", "consistent")
    rows, results, tables = [], [], []
    for group, release in releases.items():
        intervals, consistent = release.intervals(level), release.consistent()
        own = [(e, count, *intervals[e], consistent[e]) for e, count in release.counts.items()]
        counts = [dict(zip(header, row, strict=True)) for row in own]
        rows += [(group, *row) for row in own] if mechanism.groups else own
        results.append({"total": release.total, "counts": counts})
        titles = [] if tables else [_guarantee(mechanism)]
        titles += (
            [f"{mechanism.by}: {'(empty)' if group == '' else group}"] if mechanism.groups else []
        )
        tables.append(
            Table(
                ("Answer", "Count", f"{level * 100:g}% interval", "Consistent"),
                [(e, f"{n:,}", f"{low:,} to {high:,}", f"{c:,}") for e, n, low, high, c in own],
                title="\n".join(titles),
                footer=f"There are about {max(release.total, 0):,} records.",
            )
        )
    data = _terms(mechanism) | reading | {"repair": mechanism.repair, "level": level}
    if mechanism.groups:
        data["groups"] = [{"group": g} | r for g, r in zip(releases, results, strict=True)]
        header, draw = ("group", *header), partial(draw_groups, releases=releases, level=level)
    else:
        data |= results[0]
        draw = partial(draw_release, poset=mechanism.poset, release=releases[None], level=level)
    try:
        if out:
            RELEASE.write(out / "release.json", data)
            write_csv(out / "release.csv", header, rows)
            draw_figures(out, {"release.png": draw}, package="poset-knorm")
    finally:  # Its ε is spent, so a release is printed even if it could not be saved.
        finish(RELEASE, data, tables, out=None, as_json=as_json)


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
