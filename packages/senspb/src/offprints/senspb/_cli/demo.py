"""`senspb demo`: a credit model on made-up applicants, tested by trying rows and then by proof."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from offprints.shared.cli.report import Table, finish
from offprints.shared.progress import tracker

from .._adapters.load import Ensemble
from .._adapters.sklearn_reader import from_sklearn
from .._math.forest import Array, columns_of
from .._method.audit import audit
from .._method.domain import Domain
from .._method.result import Audit
from .report import DEMO, audit_data

THRESHOLD, GAP, TRIED = 0.06, 0.02, 500
# Name -> its least and greatest value. Only the first four have any bearing on a default.
FEATURES = {
    "income": (10, 150),
    "debt_percent": (0, 80),
    "late_payments": (0, 5),
    "years_employed": (0, 30),
    "age": (18, 80),
    "postcode_zone": (1, 9),
    "sex": (0, 1),
    "applied_online": (0, 1),
}


def applicants(count: int, generator: np.random.Generator) -> tuple[Array, Array]:
    """Made-up rows, and whether each defaulted."""
    rows = np.column_stack([generator.integers(a, b + 1, count) for a, b in FEATURES.values()])
    log_odds = rows[:, :4] @ [-0.012, 0.03, 0.35, -0.04] - 3.6
    return rows.astype(float), generator.logistic(size=count) < log_odds


def flips_by_trying(model: Any, rows: Array, column: int) -> int:
    """The control: on how many rows some two values of one feature show the gap."""
    low, high = list(FEATURES.values())[column]
    tried = np.tile(rows, (high - low + 1, 1, 1))
    tried[:, :, column] = np.arange(low, high + 1)[:, None]
    risks = model.predict_proba(tried.reshape(-1, rows.shape[1]))[:, 1].reshape(-1, len(rows))
    return int(
        ((risks.max(axis=0) >= THRESHOLD + GAP) & (risks.min(axis=0) <= THRESHOLD - GAP)).sum()
    )


def run_demo(*, seed: int, out: Path | None, as_json: bool) -> None:
    """Train the model, audit it, try the control, and report both."""
    generator = np.random.default_rng(seed)
    model = HistGradientBoostingClassifier(max_iter=50, max_depth=3, random_state=seed)
    model.fit(*applicants(8000, generator))
    forest, predict = from_sklearn(model)
    ensemble = Ensemble(
        replace(forest, columns=tuple(columns_of(list(FEATURES), len(FEATURES)))), predict
    )
    domain = Domain(bounds=FEATURES, integers=list(FEATURES))
    with tracker("Features") as progress:
        found = audit(
            ensemble,
            gap=GAP,
            threshold=THRESHOLD,
            tolerance=0.002,
            domain=domain,
            seed=seed,
            progress=progress,
        )
    held_out = applicants(TRIED, generator)[0]
    tried = {name: flips_by_trying(model, held_out, index) for index, name in enumerate(FEATURES)}

    conclusion = _conclusion(found, tried)
    data = {"conclusion": conclusion, "flips_by_trying": tried, **audit_data(ensemble, found)}
    rows = [
        (finding.name, tried[finding.name], finding.verdict, finding.interval)
        for finding in found.findings
    ]
    header = ("feature", f"flips in {TRIED} rows", "verdict", "largest gap")
    title = f"A credit model on made-up applicants: {ensemble}"
    table = Table(header, rows, title, f"{found.terms}\n{conclusion}")
    finish(DEMO, data, [table], out=out, as_json=as_json, figures={"demo.png": found.plot})


def _conclusion(found: Audit, tried: dict[str, int]) -> str:
    quiet = [name for name, flips in tried.items() if not flips]
    missed, proved = (
        ", ".join(name for name in quiet if found[name].verdict == verdict) or "none"
        for verdict in ("sensitive", "insensitive")
    )
    return (
        f"Trying every value on {TRIED} new applicants shows no flip for {len(quiet)} features. Of "
        f"those, a pair that flips exists all the same for: {missed}. It is proved that there is "
        f"none for: {proved}."
    )
