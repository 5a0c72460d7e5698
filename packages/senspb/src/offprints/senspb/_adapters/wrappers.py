"""What scikit-learn puts around a model: Pipelines, fitted searches and calibration."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from offprints.shared.errors import InputError

from .._math.forest import Array, Forest, Predict
from .feed import Feed, predictor
from .pipeline_reader import through_steps
from .pipeline_steps import is_idle
from .rows import Rows, are_real_names


class Parts(NamedTuple):
    """The steps before the trees, the model that holds those, and any calibration after it."""

    steps: tuple[tuple[str, Any], ...]
    core: Any
    calibrated: Any = None


def take_apart(model: Any) -> Parts:
    """Unwrap a model, however its wrappers are nested."""
    if isinstance(model, FrozenEstimator):
        return take_apart(model.estimator)
    if hasattr(model, "best_estimator_"):
        return take_apart(model.best_estimator_)
    if hasattr(model, "named_steps"):
        parts = take_apart(model.steps[-1][1])
        steps = tuple((name, step) for name, step in model.steps[:-1] if not is_idle(step))
        return parts._replace(steps=steps + parts.steps)
    if not isinstance(model, CalibratedClassifierCV):
        return Parts((), model)
    calibrated, *others = model.calibrated_classifiers_
    parts = take_apart(calibrated.estimator)
    if others or parts.calibrated or len(model.classes_) > 2:
        raise InputError(
            "A CalibratedClassifierCV is read if it is one monotone map of one model with two "
            "classes. Fit it with ensemble=False, or on a FrozenEstimator."
        )
    return parts._replace(calibrated=calibrated)


def put_together(
    model: Any, parts: Parts, forest: Forest, rows: Rows | None, *, is_sparse: bool
) -> tuple[Forest, Predict]:
    """The core's forest as the whole model applies it, and the whole model's predictions."""
    if parts.calibrated:
        forest = _calibrated(forest, parts.calibrated)
    if parts.steps:
        return through_steps(model, parts.steps, forest, rows, is_sparse=is_sparse)
    names = [column.name for column in forest.columns]
    dtypes = {at: "category" for at, column in enumerate(forest.columns) if column.labels}
    feed = Feed(
        forest.columns, names if are_real_names(names) else None, dtypes, is_sparse=is_sparse
    )
    return forest, predictor(model, feed)


def _calibrated(forest: Forest, calibrated: Any) -> Forest:
    (calibrator,), takes_margin = (
        calibrated.calibrators,
        hasattr(calibrated.estimator, "decision_function"),
    )

    def calibration(margins: Array) -> Array:
        scores = (margins if takes_margin else forest.probabilities(margins))[:, -1]
        if calibrated.method != "temperature":
            return calibrator.predict(scores).astype(np.float64)[:, None]
        scores = scores if takes_margin else np.column_stack([1 - scores, scores]).clip(0, 1)
        return calibrator.predict(scores)[:, 1:]

    lower, higher = calibration(np.array([[0.0], [1.0]]))
    if higher < lower:
        raise InputError("The calibration reverses the model's order. Fit it on other rows.")
    return replace(forest, calibration=calibration, threshold=0.5)
