"""What the commands print and store."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, draw_figures, finish
from offprints.shared.io.formats import Format
from offprints.shared.progress import note

from .cache import AUDIT, AUDIT_FILE
from .html import write_report
from .plot import draw_audit
from .summary import Outcome

_DEMO = Format("gsbak/demo", 1, ["offprints-gsbak", "torch"])
_MOST_SHOWN = 24
_FAILURES = {"flat": "scores never moved", "nan": "NaN scores", "unconfirmed": "did not repeat"}
_CAVEAT = "Norms are L2 in [0, 1] pixels, and upper bounds: a smaller change may exist."


def save_audit(summary: dict[str, Any], outcomes: list[Outcome], out: Path) -> None:
    """Store an audit with its figure and HTML report."""
    AUDIT.write(out / AUDIT_FILE, summary)
    chart = out / "audit.png"
    figures = {chart.name: partial(draw_audit, summary, outcomes)} if summary["success"] else {}
    draw_figures(out, figures, package="gsbak")
    write_report(
        out / "report.html",
        title=_title(summary),
        conclusion=_conclusion(summary),
        table=_success_table(summary),
        cards=[(_row(image), outcome.pictures) for image, outcome in _shown(summary, outcomes)],
        total=len(outcomes),
        chart=chart if figures and chart.exists() else None,
    )


def report_audit(
    summary: dict[str, Any], outcomes: list[Outcome], out: Path | None, *, as_json: bool
) -> None:
    """Print an audit that `save_audit` has stored."""
    rows = [_row(image) for image, _ in _shown(summary, outcomes)]
    more = (
        f"These are {len(rows)} of {len(outcomes)}, by norm." if len(rows) < len(outcomes) else ""
    )
    images = Table(_header("Image"), rows, _title(summary), more)
    if out:
        note(f"The report is {out / 'report.html'}")
    tables = [images, _success_table(summary), _conclusion(summary)]
    finish(AUDIT, summary, tables, out=out, as_json=as_json, is_saved=True)


def report_demo(
    summary: dict[str, Any], outcomes: list[Outcome], out: Path | None, *, as_json: bool
) -> None:
    """Save the demo in `out`, and print it."""
    title, conclusion = summary["title"], summary["conclusion"]
    rows = [_row(arm) for arm in summary["arms"]]
    table = Table(_header("Search"), rows, title, f"{conclusion} {_CAVEAT}")
    cards = [(row, outcome.pictures) for row, outcome in zip(rows, outcomes, strict=True)]
    page = partial(
        write_report, title=title, conclusion=conclusion, table=table, cards=cards, total=len(rows)
    )
    finish(_DEMO, summary, [table], out=out, as_json=as_json, files={"report.html": page})


def _title(summary: dict[str, Any]) -> str:
    options = summary["options"]
    goal = f"Pushing the label out of the top {options.k}"
    if options.targets:
        goal = f"Making the top {options.k} {', '.join(options.targets)}"
    return f"{goal}: {summary['model']}, {summary['budget']:,} queries an image"


def _shown(
    summary: dict[str, Any], outcomes: list[Outcome]
) -> list[tuple[dict[str, Any], Outcome]]:
    """The images with the smallest changes, each as its stored row and its outcome."""
    pairs = zip(summary["images"], outcomes, strict=True)
    return sorted(pairs, key=lambda pair: pair[0]["norm"] or math.inf)[:_MOST_SHOWN]


def _norm(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "none found"


def _header(first: str) -> list[str]:
    return [first, "Before", "After", "Norm", "Queries"]


def _row(image: dict[str, Any]) -> list[str]:
    before, after = (
        ", ".join(top["name"].split(",")[0] for top in image[when]) for when in ("before", "after")
    )
    outcome = _FAILURES.get(image["status"]) or _norm(image["norm"])
    return [image["name"], before, after, outcome, f"{image['queries']:,}"]


def _success_table(summary: dict[str, Any]) -> Table:
    """Success by norm and by queries, with the last column's interval."""
    query_counts, rows = [median["queries"] for median in summary["medians"]], {}
    for cell in summary["success"]:
        row = rows.setdefault(cell["radius"], [f"norm ≤ {cell['radius']:.3g}"])
        row.append(f"{cell['share']:.0%}")
        if cell["queries"] == query_counts[-1]:
            row.append(f"{cell['low']:.0%} to {cell['high']:.0%}")
    medians = ["median norm", *(_norm(median["norm"]) for median in summary["medians"]), ""]
    header = [
        "Success after queries",
        *(f"{queries:,}" for queries in query_counts),
        "95% interval",
    ]
    return Table(header, [*rows.values(), medians])


def _conclusion(summary: dict[str, Any]) -> str:
    images, counted, radius = summary["images"], summary["counted"], summary["radius"]
    found = [row["norm"] for row in images if row["success"] and row["status"] != "already"]
    parts = [f"A change was found for {len(found)} of {counted} images."]
    if already := len(images) - counted:
        parts.append(f"Not counted: {already} that met the goal unchanged.")
    if invalid := sum(row["invalid"] for row in images):
        parts.append(f"The model answered {invalid:,} queries with NaN.")
    if lucky := sum(row["status"] == "unconfirmed" for row in images):
        parts.append(f"For {lucky}, the change failed when tried again: is the model random?")
    parts.append(_CAVEAT)
    if verdict := summary["verdict"]:
        fallen = sum(norm <= radius for norm in found)
        state = "is undecided" if verdict == "undecided" else verdict
        parts.append(
            f"The gate {state}: {fallen} fell within "
            f"{radius:g}, and {100 * summary['max_share']:g}% may."
        )
    if verdict == "undecided" and 2 * counted < len(images):
        parts.append("Most images were not counted: check the labels.")
    elif verdict == "undecided":
        parts.append(
            f"For {summary['unsettled']} images, the search found nothing, or had too few queries "
            "to come that near: raise --budget."
        )
    return " ".join(parts)
