"""An audit as tables, sentences and files."""

from functools import partial
from pathlib import Path
from typing import Any

from offprints.shared.cli.report import Table, finish

from .._math.roc import Interval
from .._method.config import Score
from .._method.result import AUDIT, Audit, to_stored
from .plot import draw_rocs

_VERDICTS = {
    "pass": "Passed: every attack's AUROC is under {}, with 95% confidence.",
    "fail": "Failed: an attack's AUROC is above {}, with 95% confidence.",
    "undecided": "Undecided: this audit cannot tell whether an AUROC is above {}.",
}


def report_audit(
    audit: Audit,
    about: dict[str, Any],
    *,
    rank_by: Score | None,
    top: int,
    out: Path | None,
    as_json: bool,
) -> None:
    """Save and print an audit. `about` holds the model's name, the black box and the verdict."""
    rank_by = rank_by or audit.default_score
    data = about | {"conclusion": conclusion(audit)} | to_stored(audit, rank_by)
    figures = {}
    if audit.metrics:
        control = {"Control: the untuned reference": audit.control} if audit.control else {}
        figures["roc.png"] = partial(draw_rocs, audits={"The audited model": audit} | control)
    elif out:
        (out / "roc.png").unlink(missing_ok=True)  # An earlier run's.
    labels = [document.member for document in audit.documents]
    title = (
        f"{about['model']}{', as a proxy' if about['black_box'] else ''}: {labels.count(True)} "
        f"members, {labels.count(False)} non-members and {labels.count(None)} unlabelled documents"
    )
    tables: list[Table | str] = [_metrics_table(audit, title)]
    if exposed := audit.exposed(rank_by)[:top]:
        rows = [
            (row.name, "yes" if row.member else "?", f"{row.score:.3g}", _or_dash(row.p_value))
            for row in exposed
        ]
        tables.append(Table(("Most exposed", "Member", rank_by, "p-value"), rows))
    tables += data["conclusion"]
    if about["verdict"] == "undecided" and audit._highest_bound <= about["max_auroc"]:
        tables.append(
            f"With so few documents, even a perfect attack would show only an AUROC above "
            f"{audit._highest_bound:.2f}. Add documents."
        )
    if about["verdict"]:
        tables.append(_VERDICTS[about["verdict"]].format(about["max_auroc"]))
    finish(AUDIT, data, tables, out=out, as_json=as_json, figures=figures)


def conclusion(audit: Audit) -> list[str]:
    """The findings in sentences, with the controls and any doubts about the set-up."""
    if (null := audit.null) is None:
        return [
            "Without both members and non-members, nothing shows whether this order means "
            "anything.",
            *audit.doubts,
        ]
    metrics = audit.metrics
    finding = "The members can be told apart" if null.p_value <= 0.05 else "No score beats chance"
    lines = [
        f"{finding}: the best score, {null.best}, has an AUROC of {metrics[null.best].auroc}.",
        f"On shuffled labels the best score stays under {null.chance:.2f} in 95% of shuffles "
        f"(p = {null.p_value:.2g}).",
        f"The paper's score has {metrics['docmia'].auroc.value:.2f}, and the plain loss "
        f"{metrics['loss-ta'].auroc.value:.2f}.",
    ]
    if "odds-calibrated" not in metrics:
        lines.append(
            "No shadow models were trained, and with them an attack may do much better: see "
            "--reference and --shadow-train."
        )
    if audit.control and (before := audit.control.null):
        lines.append(
            f"The untuned reference tells them apart too (p = {before.p_value:.2g}), so the two "
            "sets may differ in more than training."
            if before.p_value <= 0.05
            else f"The untuned reference does not tell them apart (p = {before.p_value:.2g})."
        )
    return lines + audit.doubts


def _metrics_table(audit: Audit, title: str) -> Table:
    if not audit.metrics:
        return Table((), (), title)
    before = audit.control.metrics if audit.control else {}
    header = ["Score", "AUROC", "TPR, FPR under 1%", "TPR, FPR under 5%", "Accuracy", "F1"]
    if before:
        header.append("Untuned AUROC")
    rows = []
    for name, metrics in audit.metrics.items():
        strict, _, loose = metrics.operating_points
        row = [name, *map(_short, (metrics.auroc, strict.tpr, loose.tpr))]
        row += [f"{metrics.accuracy:.2f}", f"{metrics.f1:.2f}"]
        if before:
            row.append(_short(before[name].auroc) if name in before else "")
        rows.append(row)
    strict, _, loose = audit.metrics["docmia"].operating_points
    footer = (
        f"Intervals are 95%. On new non-members, the two thresholds' FPRs may be up to "
        f"{strict.fpr.high:.0%} and {loose.fpr.high:.0%}."
    )
    return Table(header, rows, title, footer)


def _short(interval: Interval) -> str:
    return f"{interval.value:.2f} ({interval.low:.2f}-{interval.high:.2f})"


def _or_dash(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
