"""An audit as tables, sentences and files."""

from pathlib import Path
from typing import Any

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.progress import note

from ._result import AUDIT, Audit, contents
from ._roc import Interval
from ._settings import Score

_VERDICTS = {
    "pass": "Passed: every attack's AUROC is under {}, with 95% confidence.",
    "fail": "Failed: an attack's AUROC is above {}, with 95% confidence.",
    "undecided": "Undecided: this audit cannot tell whether an AUROC is above {}.",
}


def report_audit(
    audit: Audit,
    about: dict[str, Any],
    *,
    rank_by: Score,
    top: int,
    out: Path | None,
    as_json: bool,
) -> None:
    data = about | {"conclusion": conclusion(audit)} | contents(audit, rank_by)
    if out:
        AUDIT.write(out / "audit.json", data)
        _save_figure(audit, out / "roc.png")
        note(f"Saved in {out}")
    if as_json:
        print_json(AUDIT.document(data))
        return
    labels = [each.member for each in audit.documents]
    title = (
        f"{about['model']}{', as a proxy' if about['black_box'] else ''}: {labels.count(True)} "
        f"members, {labels.count(False)} non-members and {labels.count(None)} unlabelled documents"
    )
    _print_metrics(audit, title)
    if top and (exposed := audit.exposed(rank_by)[:top]):
        rows = (
            (x.name, "yes" if x.member else "?", f"{x.score:.3g}", _or_dash(x.p_value))
            for x in exposed
        )
        print_table(("Most exposed", "Member", rank_by, "p-value"), rows)
    gate = [_VERDICTS[about["verdict"]].format(about["max_auroc"])] if about["verdict"] else []
    print_table((), (), footer="\n".join([*data["conclusion"], *gate]))


def conclusion(audit: Audit) -> list[str]:
    """What the numbers allow one to say."""
    if (null := audit.null) is None:
        return [
            "Without both members and non-members, nothing shows whether this order means anything."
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
    if audit.control and (before := audit.control.null):
        lines.append(
            f"The untuned reference tells them apart too (p = {before.p_value:.2g}), so the two "
            "sets may differ in more than training."
            if before.p_value <= 0.05
            else f"The untuned reference does not tell them apart (p = {before.p_value:.2g})."
        )
    return lines + audit.doubts


def _print_metrics(audit: Audit, title: str) -> None:
    before = audit.control.metrics if audit.control else {}
    header = ["Score", "AUROC", "TPR, FPR under 1%", "TPR, FPR under 5%", "Accuracy", "F1"]
    rows = []
    for name, each in audit.metrics.items():
        strict, _, loose = each.operating_points
        row = [name, *map(_short, (each.auroc, strict.tpr, loose.tpr))]
        row += [f"{each.accuracy:.2f}", f"{each.f1:.2f}"]
        rows.append([*row, _short(before[name].auroc) if name in before else ""] if before else row)
    if not rows:
        print_table((), (), title=title)
        return
    strict, _, loose = audit.metrics["docmia"].operating_points
    footer = (
        f"Intervals are 95%. On new non-members, the two thresholds' FPRs may be up to "
        f"{strict.fpr.high:.0%} and {loose.fpr.high:.0%}."
    )
    print_table(header + ["Untuned AUROC"] * bool(before), rows, title=title, footer=footer)


def _save_figure(audit: Audit, path: Path) -> None:
    path.unlink(missing_ok=True)  # An earlier run's.
    if audit.metrics and can_plot("docmia"):
        from ._plot import draw_rocs

        control = {"Control: the untuned reference": audit.control} if audit.control else {}
        draw_rocs(path, {"The audited model": audit} | control)


def _short(interval: Interval) -> str:
    return f"{interval.value:.2f} ({interval.low:.2f}-{interval.high:.2f})"


def _or_dash(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
