"""What scikit-learn puts around a model: Pipelines, fitted searches and calibration."""

from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metaestimators import available_if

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


class _FromMargins(ClassifierMixin, BaseEstimator):
    """Stands in for a calibrated model, and takes its margins in place of its rows.

    Which output a calibration reads, and on what scale, depends on scikit-learn's version.
    """

    def __init__(self, model: Any, forest: Forest) -> None:
        self.model, self.forest, self.classes_ = model, forest, model.classes_

    def predict_proba(self, margins: Array) -> Array:
        second = self.forest.probabilities(margins)[:, -1].clip(0, 1).astype(self.forest.sum_type)
        return np.column_stack([1 - second, second])

    @available_if(lambda self: hasattr(self.model, "decision_function"))
    def decision_function(self, margins: Array) -> Array:
        return margins[:, -1]


def _calibrated(forest: Forest, calibrated: Any) -> Forest:
    on_margins = copy(calibrated)
    on_margins.estimator = _FromMargins(calibrated.estimator, forest)

    def calibration(margins: Array) -> Array:
        return on_margins.predict_proba(margins)[:, 1:].astype(np.float64)

    lower, higher = calibration(np.array([[0.0], [1.0]]))
    if higher < lower:
        raise InputError("The calibration reverses the model's order. Fit it on other rows.")
    return replace(forest, calibration=calibration, threshold=0.5)
