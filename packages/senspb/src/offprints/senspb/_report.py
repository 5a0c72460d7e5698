"""What the commands print and save."""

from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.report import can_plot, print_json, print_table
from offprints.shared.io.formats import Format

from ._ensemble import Ensemble
from ._findings import Audit, Finding
from ._result import Result, shown

CHECK, AUDIT, DEMO = (
    Format(f"senspb/{name}", 1, ["offprints-senspb"]) for name in ("check", "audit", "demo")
)


def plain(result: Result | Finding) -> dict[str, Any]:
    """With lists for its arrays."""
    fields = vars(result).items()
    return {name: own.tolist() if isinstance(own, np.ndarray) else own for name, own in fields}


def report_check(ensemble: Ensemble, result: Result, out: Path | None, *, as_json: bool) -> None:
    """The verdict, and the whole pair if there is one."""
    data = {"model": str(ensemble), "columns": ensemble.features, **plain(result)}
    if out:
        CHECK.write(out / "check.json", data)
    if as_json:
        return print_json(CHECK.document(data))
    print_check(ensemble, result)


def print_check(ensemble: Ensemble, result: Result) -> None:
    """The rows side by side, with what differs first."""
    title = f"{ensemble}\n{result}"
    if not result.records:
        return print_table((), (), title=title)
    first, second = result.records
    rows = [(name, shown(first[name]), shown(second[name])) for name in result.features]
    rows += [(name, shown(first[name]), "same") for name in first if name not in result.features]
    footer = f"Both rows were replayed on {result.replayed_on}."
    if result.start is not None:
        but = f", but for {', '.join(result.moved)}" if result.moved else ""
        footer += f" The other features are those of data row {result.start}, counted from 0{but}."
    print_table(("feature", "first row", "second row"), rows, title=title, footer=footer)


def audit_data(ensemble: Ensemble, audit: Audit) -> dict[str, Any]:
    """An audit as it is stored."""
    findings = [plain(finding) for finding in audit.findings]
    return {
        "model": str(ensemble),
        "columns": ensemble.features,
        **vars(audit),
        "findings": findings,
    }


def report_audit(ensemble: Ensemble, audit: Audit, out: Path | None, *, as_json: bool) -> None:
    """A row for each feature."""
    data = audit_data(ensemble, audit)
    if out:
        AUDIT.write(out / "audit.json", data)
        if can_plot("senspb"):
            audit.plot(out / "audit.png")
    if as_json:
        return print_json(AUDIT.document(data))
    rows = [(own.name, own.verdict, own.interval, f"{own.seconds:.2f}") for own in audit.findings]
    header = ("feature", "verdict", "largest gap", "seconds")
    print_table(header, rows, title=str(ensemble), footer=audit.terms)
