"""ROC curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from offprints.shared.io.plot import CONTROL, NEUTRAL, OTHER, OURS, figure

from .._method.result import Audit

# Each is thinner than the last, as they often coincide.
_CURVES = {
    "docmia": {"color": OURS, "linewidth": 6, "alpha": 0.3},
    "docmia-signed": {"color": OURS, "linewidth": 3},
    "odds-calibrated": {"color": OTHER, "linewidth": 2},
    "loss-ta": {"color": CONTROL, "linewidth": 1.5, "linestyle": "--"},
}


def draw_rocs(path: Path, audits: Mapping[str, Audit]) -> None:
    """A panel for each audit, under its title."""
    with figure(path, panels=len(audits)) as panels:
        for axes, (title, audit) in zip(panels, audits.items(), strict=True):
            _draw(axes, audit)
            axes.set(title=title, xlabel="false-positive rate", ylabel="true-positive rate")


def _draw(axes: Any, audit: Audit) -> None:
    axes.plot([0, 1], [0, 1], ":", color=NEUTRAL, linewidth=1)
    for name, style in _CURVES.items():
        if name in audit.metrics:
            members, others = audit.split(name)
            labels = np.arange(len(members) + len(others)) < len(members)
            false, true, _ = roc_curve(labels, np.concatenate([members, others]))
            label = f"{name} {audit.metrics[name].auroc.value:.2f}"
            axes.plot(false, true, label=label, **style)
    axes.legend(title="AUROC", loc="lower right")
