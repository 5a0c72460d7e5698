"""What the commands print and save."""

from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format

from .._adapters.load import Ensemble
from .._method.result import Audit, Finding, Result, format_value

CHECK, AUDIT, DEMO = (
    Format(f"senspb/{name}", 1, ["offprints-senspb"]) for name in ("check", "audit", "demo")
)


def stored_fields(result: Result | Finding) -> dict[str, Any]:
    """The result's fields, with lists in place of arrays."""
    fields = vars(result).items()
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields
    }


def report_check(ensemble: Ensemble, result: Result, out: Path | None, *, as_json: bool) -> None:
    """Show the verdict, and the whole pair if there is one."""
    data = {"model": str(ensemble), "columns": ensemble.features, **stored_fields(result)}
    tables: list[Table | str] = [f"{ensemble}\n{result}"]
    if result.records:
        tables.append(_pair_table(result))
    finish(CHECK, data, tables, out=out, as_json=as_json)


def _pair_table(result: Result) -> Table:
    """The two rows side by side, with the features that differ first."""
    first, second = result.records
    rows = [
        (name, format_value(first[name]), format_value(second[name])) for name in result.features
    ]
    rows += [
        (name, format_value(first[name]), "same") for name in first if name not in result.features
    ]
    footer = f"Both rows were replayed on {result.replayed_on}."
    if result.start is not None:
        but = f", but for {', '.join(result.moved)}" if result.moved else ""
        footer += f" The other features are those of data row {result.start}, counted from 0{but}."
    return Table(("feature", "first row", "second row"), rows, footer=footer)


def audit_data(ensemble: Ensemble, audit: Audit) -> dict[str, Any]:
    """An audit as it is stored."""
    findings = [stored_fields(finding) for finding in audit.findings]
    return {
        "model": str(ensemble),
        "columns": ensemble.features,
        **vars(audit),
        "findings": findings,
    }


def report_audit(ensemble: Ensemble, audit: Audit, out: Path | None, *, as_json: bool) -> None:
    """Show a row for each feature, and draw the intervals."""
    rows = [
        (finding.name, finding.verdict, finding.interval, f"{finding.seconds:.2f}")
        for finding in audit
    ]
    header = ("feature", "verdict", "largest gap", "seconds")
    table = Table(header, rows, str(ensemble), audit.terms)
    data = audit_data(ensemble, audit)
    finish(AUDIT, data, [table], out=out, as_json=as_json, figures={"audit.png": audit.plot})
