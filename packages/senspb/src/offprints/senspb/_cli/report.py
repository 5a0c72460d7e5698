"""What the commands print and save."""

from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.cli.report import Table, finish
from offprints.shared.io.formats import Format
from offprints.shared.io.spreadsheet import write_csv

from .._adapters.load import Ensemble
from .._adapters.rows import Rows
from .._method.result import Audit, Finding, Result, format_value

CHECK, AUDIT, DEMO = (
    Format(f"senspb/{name}", 2, ["offprints-senspb"]) for name in ("check", "audit", "demo")
)


def stored_fields(result: Result | Finding) -> dict[str, Any]:
    """The result's fields, with lists in place of arrays."""
    fields = vars(result).items()
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields
    }


def report_check(
    ensemble: Ensemble, result: Result, rows: Rows | None, out: Path | None, *, as_json: bool
) -> None:
    """Show the verdict, and the whole pair if there is one."""
    data = {"model": str(ensemble), "columns": ensemble.features, **stored_fields(result)}
    tables: list[Table | str] = [f"{ensemble}\n{result}"]
    if result.records:
        tables.append(_pair_table(result))

    def list_flipped(path: Path) -> None:
        if rows is None:
            return path.unlink(missing_ok=True)
        records = ensemble._records(rows.matrix(ensemble._forest)[list(result.flipped)])
        cells = (map(_cell, record.values()) for record in records)
        lines = ((row, *values) for row, values in zip(result.flipped, cells, strict=True))
        return write_csv(path, ("row", *ensemble.features), lines)

    finish(CHECK, data, tables, out=out, as_json=as_json, files={"flipped.csv": list_flipped})


def _cell(value: Any) -> Any:
    return (
        ""
        if value != value
        else int(value)
        if isinstance(value, float) and value.is_integer()
        else value
    )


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
    columns = {
        "feature": [finding.name for finding in audit],
        "verdict": [finding.verdict for finding in audit],
        f"largest {'difference' if audit.difference else 'gap'}": [
            finding.interval for finding in audit
        ],
    }
    if audit.counted_rows is not None:
        columns[f"flips in {audit.counted_rows:,} rows"] = [
            f"{finding.flipped_rows:,}" for finding in audit
        ]
    columns["seconds"] = [f"{finding.seconds:.2f}" for finding in audit]
    table = Table(
        tuple(columns), list(zip(*columns.values(), strict=True)), str(ensemble), audit.terms
    )

    def list_flipped(path: Path) -> None:
        if audit.counted_rows is None:
            return path.unlink(missing_ok=True)
        lines = ((finding.name, row) for finding in audit for row in finding.flipped)
        return write_csv(path, ("feature", "row"), lines)

    data = audit_data(ensemble, audit)
    finish(
        AUDIT,
        data,
        [table],
        out=out,
        as_json=as_json,
        figures={"audit.png": audit.plot},
        files={"flipped.csv": list_flipped},
    )
