"""A user's model: parsed once, and checked against the library that it comes from."""

import operator
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError, first_line
from offprints.shared.exports import public
from offprints.shared.io.records import column_name

from .._math.forest import Array, Forest, Predict
from .lightgbm_reader import from_lightgbm
from .model_files import read_file
from .xgboost_reader import from_xgboost

Feature = int | str
LARGEST = float(np.finfo(np.float32).max)


@public
class Ensemble:
    """A model that `load` has read. Give it in place of the model, to read that only once.

    It replays pairs on the model that it was read from, so load it again after more training.
    """

    def __init__(self, forest: Forest, predict: Predict | None) -> None:
        self._forest, self._predict, self._lock = forest, predict, threading.Lock()
        self._grids: dict[object, Any] = {}
        self._test_rows = _edge_case_rows(forest)
        self._compare(self._test_rows)
        self._test_probabilities = self._replay(self._test_rows[:8])

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The names of its columns, in order."""
        return tuple(column.name for column in self._forest.columns)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels of its classes."""
        return self._forest.classes

    def __repr__(self) -> str:
        forest = self._forest
        remark = f" ({forest.remark})" if forest.remark else ""
        sizes = f"{len(forest.roots):,} trees{remark}, {len(forest.columns):,} features"
        return f"{forest.library} model of {sizes}"

    @property
    def _replayed_on(self) -> str:
        return self._forest.library if self._predict else "the parsed trees"

    def _replay(self, rows: Array) -> Array:
        """The library's probabilities: of the second class if there are two, or else of each."""
        if self._predict is None:
            return self._parsed(rows)
        with self._lock:
            return self._shaped(np.asarray(self._predict(rows), dtype=np.float64))

    def _parsed(self, rows: Array) -> Array:
        """The probabilities by our own reading of the trees."""
        return self._shaped(self._forest.probabilities(self._forest.margins(rows)))

    def _shaped(self, probabilities: Array) -> Array:
        return probabilities[:, -1] if len(self.classes) == 2 else probabilities

    def _columns(self, features: Iterable[Feature] | Feature) -> list[int]:
        """Indices, each once. A name may differ in case and spacing, as LightGBM changes those."""
        given: Any = [features] if isinstance(features, str | int | np.integer) else features
        return list(dict.fromkeys(map(self._column, given)))

    def _column(self, feature: Feature) -> int:
        names = self.features
        if isinstance(feature, str):
            alike = [
                at for at, name in enumerate(names) if column_name(name) == column_name(feature)
            ]
            if feature in names or len(alike) == 1:
                return names.index(feature) if feature in names else alike[0]
            close = get_close_matches(feature, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(names):.120}."
            raise InputError(f"The model has no feature {feature!r}. {hint}")
        is_index = hasattr(feature, "__index__") and not isinstance(feature, bool | np.bool_)
        if not (is_index and 0 <= operator.index(feature) < len(names)):
            raise InputError(
                f"There is no feature {feature!r}. Give a name, or an index from 0 to "
                f"{len(names) - 1}."
            )
        return operator.index(feature)

    def _check_unchanged(self) -> None:
        if not np.allclose(
            self._replay(self._test_rows[:8]), self._test_probabilities, rtol=1e-6, atol=0
        ):
            raise InputError("The model has changed since it was loaded. Call `load` again.")

    def _compare(self, rows: Array) -> None:
        """Refuse the model unless the parsed trees predict on these rows what the library does."""
        theirs, ours = self._replay(rows), self._parsed(rows)
        # Relative to the distance from 0 or 1, as a confident model would hide a wrong leaf.
        allowed = (1e-4 + 2 * self._forest.rounding) * np.minimum(ours, 1 - ours) + 5e-7
        if theirs.shape != ours.shape or not (np.abs(theirs - ours) <= allowed).all():
            raise InputError(
                f"The trees as read here do not predict what {self._forest.library} does, so no "
                "verdict could be trusted. It may be a subclass, or a version that is too new."
            )


def load(model: Any, *, missing: float | None = None) -> Ensemble:
    """Read a classifier, and check the reading against its library at and beside its thresholds.

    Args:
        model: A fitted model of XGBoost, LightGBM or scikit-learn, or the path of XGBoost's JSON or
            UBJSON, LightGBM's text, or a skops file.
        missing: For XGBoost, a value that counts as missing, which its files do not hold. Give 0
            for a model that is fed sparse matrices: it takes their zeros for missing.
    """
    if isinstance(model, str | os.PathLike):
        found = read_file(Path(model), missing)
        ensemble = Ensemble(*found) if isinstance(found, tuple) else _from_object(found, None)
    else:
        ensemble = model if isinstance(model, Ensemble) else _from_object(model, missing)
    if missing is not None and (ensemble is model or ensemble._forest.library != "XGBoost"):
        raise InputError("`missing` is for an XGBoost model that is not loaded yet. Leave it out.")
    return ensemble


def _from_object(model: Any, missing: float | None) -> Ensemble:
    model = _unwrapped(model)
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    try:
        if "xgboost" in libraries:
            forest, predict = from_xgboost(model, missing)
        elif "lightgbm" in libraries:
            forest, predict = from_lightgbm(model)
        elif "sklearn" in libraries:
            from .sklearn_reader import from_sklearn

            forest, predict = from_sklearn(model)
        else:
            raise InputError(
                f"A {type(model).__name__} is not read. Give a classifier of XGBoost, LightGBM or "
                "scikit-learn, or the path of a saved one."
            )
    except AttributeError as error:  # The libraries' NotFittedError is one.
        raise InputError(f"The {type(model).__name__} is not read: {first_line(error)}") from error
    classes = tuple(np.asarray(getattr(model, "classes_", forest.classes)).tolist())
    return Ensemble(replace(forest, classes=classes), predict)


def _unwrapped(model: Any) -> Any:
    """The classifier inside a fitted search or a Pipeline that leaves the features as they are."""
    if hasattr(model, "best_estimator_"):
        return _unwrapped(model.best_estimator_)
    if not hasattr(model, "named_steps"):
        return model
    for name, step in model.steps[:-1]:
        # A resampler acts only while the pipeline is fitted.
        if step not in (None, "passthrough") and not hasattr(step, "fit_resample"):
            raise InputError(
                f"The Pipeline's step {name!r}, a {type(step).__name__}, changes the features. "
                "Check its last step, `pipeline[-1]`, on the columns that reach it. If that is "
                "XGBoost and they are sparse, give `load(pipeline[-1], missing=0)`."
            )
    return _unwrapped(model.steps[-1][1])


def _edge_case_rows(forest: Forest, count: int = 256) -> Array:
    """Rows of values at and just below the cuts, zeros, missing values, and every category."""
    generator, columns = np.random.default_rng(0), []
    for column, at in zip(forest.columns, forest.splits_by_column, strict=True):
        odd = [np.nan] if forest.takes_nan else []
        if column.levels:
            usual = np.array(column.levels)
        else:
            # Drawn from the nodes, so that a cut comes up as often as it is used.
            cuts = forest.nodes.cut[at].clip(-LARGEST / 2, LARGEST / 2).astype(forest.input_type)
            usual = np.concatenate([cuts, np.nextafter(cuts, -np.inf), [0.0]])
            odd += [0.0, *(end for end in forest.missing_range if abs(end) <= LARGEST)]
        values, is_odd = generator.choice(usual, count), generator.random(count) < 0.15
        columns.append(np.where(is_odd, generator.choice(odd, count), values) if odd else values)
    return np.stack(columns, axis=1).astype(np.float64)
