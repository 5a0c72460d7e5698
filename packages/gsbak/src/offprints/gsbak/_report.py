"""Results as tables, JSON and a page."""

import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from PIL import Image

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.formats import Format
from offprints.shared.io.html import write_page
from offprints.shared.io.images import data_uri
from offprints.shared.progress import note

from ._audit import Finding
from ._folder import AUDIT, AUDIT_FILE

_DEMO = Format("gsbak/demo", 1, ["offprints-gsbak", "torch"])
_MOST_SHOWN = 24
_FAILURES = {"flat": "scores never moved", "nan": "NaN scores"}
_CAVEAT = "Norms are L2 in [0, 1] pixels, and upper bounds: a smaller change may exist."


def save_audit(summary: dict[str, Any], findings: list[Finding], out: Path) -> None:
    """Store an audit with its figure and page."""
    AUDIT.write(out / AUDIT_FILE, summary)
    chart = None
    if summary["success"] and can_plot("gsbak"):
        from ._plot import draw_audit

        draw_audit(summary, findings, chart := out / "audit.png")
    title, conclusion, shown = _title(summary), _conclusion(summary), _shown(summary, findings)
    _write_report(out, title, conclusion, _success(summary), chart, shown, len(findings))


def report_audit(
    summary: dict[str, Any], findings: list[Finding], out: Path | None, *, as_json: bool
) -> None:
    """Print an audit, and where it was saved."""
    if out:
        _point_to_report(out)
    if as_json:
        print_json(AUDIT.document(summary))
        return
    rows = [_row(image) for image, _ in _shown(summary, findings)]
    more = f"These are {len(rows)} of {len(findings)}, by norm." * (len(rows) < len(findings))
    print_table(_header("Image"), rows, title=_title(summary), footer=more)
    print_table(*_success(summary), footer=_conclusion(summary))


def report_demo(
    summary: dict[str, Any], findings: list[Finding], out: Path | None, *, as_json: bool
) -> None:
    """Print the demo, and save it in `out`."""
    title, arms = summary["title"], summary["arms"]
    table, conclusion = (_header("Search"), [_row(arm) for arm in arms]), summary["conclusion"]
    if out:
        _DEMO.write(out / "demo.json", summary)
        shown = list(zip(arms, findings, strict=True))
        _write_report(out, title, conclusion, table, None, shown, len(arms))
        _point_to_report(out)
    if as_json:
        print_json(_DEMO.document(summary))
    else:
        print_table(*table, title=title, footer=f"{conclusion} {_CAVEAT}")


def _title(summary: dict[str, Any]) -> str:
    options = summary["options"]
    goal = f"Pushing the label out of the top {options.k}"
    if options.targets:
        goal = f"Making the top {options.k} {', '.join(options.targets)}"
    return f"{goal}: {summary['model']}, {summary['budget']:,} queries an image"


def _shown(
    summary: dict[str, Any], findings: list[Finding]
) -> list[tuple[dict[str, Any], Finding]]:
    pairs = zip(summary["images"], findings, strict=True)
    return sorted(pairs, key=lambda pair: pair[0]["norm"] or math.inf)[:_MOST_SHOWN]


def _norm(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "none found"


def _header(first: str) -> list[str]:
    return [first, "Before", "After", "Norm", "Queries"]


def _row(image: dict[str, Any]) -> list[str]:
    before, after = (
        ", ".join(each["name"].split(",")[0] for each in image[when])
        for when in ("before", "after")
    )
    outcome = _FAILURES.get(image["status"]) or _norm(image["norm"])
    return [image["name"], before, after, outcome, f"{image['queries']:,}"]


def _success(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Success by norm and by queries, with the last column's interval."""
    marks, rows = [each["queries"] for each in summary["medians"]], {}
    for cell in summary["success"]:
        row = rows.setdefault(cell["radius"], [f"norm ≤ {cell['radius']:.3g}"])
        row.append(f"{cell['share']:.0%}")
        if cell["queries"] == marks[-1]:
            row.append(f"{cell['low']:.0%} to {cell['high']:.0%}")
    medians = ["median norm", *(_norm(each["norm"]) for each in summary["medians"]), ""]
    header = ["Success after queries", *(f"{mark:,}" for mark in marks), "95% interval"]
    return header, [*rows.values(), medians]


def _conclusion(summary: dict[str, Any]) -> str:
    images, counted, radius = summary["images"], summary["counted"], summary["radius"]
    found = [each["norm"] for each in images if each["success"] and each["status"] != "already"]
    parts = [f"A change was found for {len(found)} of {counted} images."]
    if already := len(images) - counted:
        parts.append(f"Not counted: {already} that met the goal unchanged.")
    if invalid := sum(each["invalid"] for each in images):
        parts.append(f"The model answered {invalid:,} queries with NaN.")
    parts.append(_CAVEAT)
    if verdict := summary["verdict"]:
        fallen = sum(norm <= radius for norm in found)
        parts.append(
            f"The gate {'is ' * (verdict == 'undecided')}{verdict}: {fallen} fell within "
            f"{radius:g}, and {100 * summary['max_share']:g}% may."
        )
    if verdict == "undecided" and 2 * counted < len(images):
        parts.append("Most images were not counted: check the labels.")
    elif verdict == "undecided":
        parts.append("A search that found nothing shows nothing: raise --budget.")
    return " ".join(parts)


def _write_report(
    out: Path,
    title: str,
    conclusion: str,
    table: tuple[list[str], list[list[str]]],
    chart: Path | None,
    shown: list[tuple[dict[str, Any], Finding]],
    total: int,
) -> None:
    cards = [(_row(image), list(map(data_uri, finding.pictures))) for image, finding in shown]
    chart_uri = None
    if chart:
        with Image.open(chart) as picture:
            chart_uri = data_uri(picture)
    write_page(
        out / "report.html",
        (files("offprints.gsbak") / "report.html").read_text("utf-8"),
        title=title,
        conclusion=conclusion,
        summary=table,
        chart=chart_uri,
        cards=cards,
        total=total,
    )


def _point_to_report(out: Path) -> None:
    note(f"The report is {out / 'report.html'}")
