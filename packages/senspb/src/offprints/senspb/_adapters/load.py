"""A user's model: parsed once, and checked against the library that it comes from."""

import logging
import operator
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offprints.shared.errors import InputError, first_line, require_extra
from offprints.shared.exports import public
from offprints.shared.io.records import column_name

from .._math.forest import Array, Forest, Predict, categorical_column
from .lightgbm_reader import from_lightgbm
from .model_files import read_file
from .rows import LARGEST, Rows, as_rows
from .xgboost_reader import from_xgboost

logger = logging.getLogger(__name__)

Feature = int | str


@public
class Ensemble:
    """A model that `load` has read. Give it in place of the model, to read that only once.

    It replays pairs on the model that it was read from, so load it again after more training.
    """

    def __init__(self, forest: Forest, predict: Predict | None) -> None:
        self._forest, self._predict, self._lock = forest, predict, threading.Lock()
        # Reads the model again, for other rows and for sparse input or dense.
        self._read: Callable[[Rows | None, bool], Ensemble] | None = None
        self._variants: dict[object, Ensemble] = {}
        self._read_for: object = None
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
        """The labels of its classes. A regressor has none."""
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
            return np.concatenate(
                [self._parsed(rows[at : at + 1000]) for at in range(0, len(rows), 1000)]
            )
        with self._lock:
            return self._shaped(np.asarray(self._predict(rows), dtype=np.float64))

    def _parsed(self, rows: Array) -> Array:
        """The probabilities by our own reading of the trees."""
        return self._shaped(self._forest.probabilities(self._forest.margins(rows)))

    def _shaped(self, probabilities: Array) -> Array:
        return probabilities[:, -1] if len(self.classes) <= 2 else probabilities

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
            # An encoder's output, such as sex_Male or cat__sex_Male, stands for its raw column.
            for at, column in enumerate(self._forest.columns):
                dummies = (f"{column.name}_{label}" for label in column.labels or ())
                if feature.rpartition("__")[2] in dummies:
                    return at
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

    def _records(self, rows: Array) -> tuple[dict[str, Any], ...]:
        """Rows by name, with the labels of categories."""
        columns = self._forest.columns
        return tuple(
            {column.name: column.label(value) for column, value in zip(columns, row, strict=True)}
            for row in rows.tolist()
        )

    def _suited_to(self, rows: Rows | None, *, is_sparse: bool) -> "Ensemble":
        """The model as it takes these rows, and with their names for its columns."""
        needs = _needs(self._forest, rows, is_sparse=is_sparse)
        if self._read is None or needs == self._read_for:
            return self
        if needs not in self._variants:
            self._check_unchanged()
            self._variants = {needs: self._read(rows, is_sparse)}
        return self._variants[needs]

    def _check_unchanged(self) -> None:
        if not np.allclose(
            self._replay(self._test_rows[:8]), self._test_probabilities, rtol=1e-6, atol=0
        ):
            raise InputError("The model has changed since it was loaded. Call `load` again.")

    def _compare(self, rows: Array) -> None:
        """Refuse the model unless the parsed trees predict on these rows what the library does."""
        forest, theirs, ours = self._forest, self._replay(rows), self._parsed(rows)
        # Relative to the distance from 0 or 1, as a confident model would hide a wrong leaf.
        allowed = (1e-4 + 2 * self._forest.rounding) * np.minimum(ours, 1 - ours) + 5e-7
        if not forest.classes:
            allowed = 2 * forest.rounding + 1e-12 * np.abs(ours)
        elif forest.calibration:  # It may be steep.
            margins = forest.margins(rows)
            error = forest.margin_error(margins)
            allowed = (
                allowed
                + (forest.probabilities(margins + error) - forest.probabilities(margins - error))[
                    :, 0
                ]
            )
        if theirs.shape != ours.shape or not (np.abs(theirs - ours) <= allowed).all():
            raise InputError(
                f"The trees as read here do not predict what {self._forest.library} does, so no "
                "verdict could be trusted. It may be a subclass, or a version that is too new."
            )


def load(model: Any, *, missing: float | None = None, rows: Any = None) -> Ensemble:
    """Read a model, and check the reading against its library at and beside its thresholds.

    Args:
        model: A fitted model of XGBoost, LightGBM, CatBoost or scikit-learn, a Pipeline that ends
            in one, an ONNX model, or the path of a saved one.
        missing: For XGBoost, the value that counts as missing, which it does not record. Give 0 for
            a model that is fed sparse matrices, and NaN for one that is fed dense rows.
        rows: Real ones. Only CatBoost's categories need them here, for their labels.
    """
    rows = as_rows(rows)
    is_sparse = rows is not None and rows.is_sparse
    if isinstance(model, Ensemble):
        ensemble = model if rows is None else model._suited_to(rows, is_sparse=is_sparse)
    else:
        ensemble = _read(model, missing, rows, is_sparse=is_sparse)
    if missing is not None and (
        isinstance(model, Ensemble) or ensemble._forest.library != "XGBoost"
    ):
        raise InputError("`missing` is for an XGBoost model that is not loaded yet. Leave it out.")
    return ensemble


def _read(model: Any, missing: float | None, rows: Rows | None, *, is_sparse: bool) -> Ensemble:
    found = model
    if isinstance(model, str | os.PathLike):
        found = read_file(Path(model), _blank(missing, is_sparse=is_sparse))
    if not isinstance(found, tuple) or found is model:
        try:
            found = _from_object(found, missing, rows, is_sparse=is_sparse)
        except AttributeError as error:  # The libraries' NotFittedError is one.
            name = type(found).__name__
            raise InputError(f"The {name} is not read: {first_line(error)}") from error
    forest, predict = _with_frame_labels(found[0], rows), found[1]
    if rows is not None:
        names = rows.given_names([column.name for column in forest.columns])
        columns = zip(forest.columns, names, strict=True)
        forest = replace(forest, columns=tuple(replace(old, name=name) for old, name in columns))
    ensemble = Ensemble(forest, predict)
    ensemble._read = lambda rows, is_sparse: _read(model, missing, rows, is_sparse=is_sparse)
    ensemble._read_for = _needs(forest, rows, is_sparse=is_sparse)
    return ensemble


def _with_frame_labels(forest: Forest, rows: Rows | None) -> Forest:
    """Give LightGBM's labels to their columns, if the rows show which those are."""
    if not forest.frame_labels:
        return forest
    if rows is None or not (places := rows.categorical(forest)):
        logger.warning(
            "it is not known which columns were pandas categoricals. Without rows that show it, "
            "their values in bounds and pairs are codes from 0."
        )
        return forest
    columns = list(forest.columns)
    for at, labels in zip(places, forest.frame_labels, strict=True):
        columns[at] = categorical_column(columns[at], forest.nodes, at, labels)
    return replace(forest, columns=tuple(columns), frame_labels=())


def _needs(forest: Forest, rows: Rows | None, *, is_sparse: bool) -> tuple:
    """All about some rows that changes how a model is read."""
    names: Any = tuple(column.name for column in forest.columns)
    unusual: list[tuple] = []
    if rows is not None and forest.frame_labels:
        unusual.append(tuple(rows.categorical(forest)))
    if rows is not None and forest.learns_from_rows:
        for column, at in zip(forest.columns, rows.places(names), strict=True):
            if column.labels or rows.has_text(at):
                unusual += [(column.name, label) for label in rows.new_labels(column, at)]
            elif rows.dtype(at) == "float32":
                unusual.append((column.name,))
    return names if rows is None else rows.given_names(names), tuple(unusual), is_sparse


def _blank(missing: float | None, *, is_sparse: bool) -> float | None:
    """XGBoost's missing value for such rows."""
    return 0.0 if is_sparse and (missing is None or np.isnan(missing)) else missing


def _from_object(
    model: Any, missing: float | None, rows: Rows | None, *, is_sparse: bool
) -> tuple[Forest, Predict]:
    if not {"sklearn", "imblearn"} & _libraries(model):
        return _from_trees(model, _blank(missing, is_sparse=is_sparse), rows)
    from .wrappers import put_together, take_apart

    parts = take_apart(model)
    if not parts.steps and not parts.calibrated:
        return _from_trees(parts.core, _blank(missing, is_sparse=is_sparse), rows)
    is_sparse |= missing == 0
    if parts.steps:
        forest, _ = _from_trees(parts.core, None, None)
    else:
        forest, _ = _from_trees(parts.core, _blank(None, is_sparse=is_sparse), rows)
        forest = _with_frame_labels(forest, rows)
    if missing is not None:
        if missing != 0 and not np.isnan(missing):
            raise InputError(
                "Give that `missing` to the XGBoost model inside, and leave it out here."
            )
        forest = replace(forest, zeros_in_doubt=False)
    return put_together(model, parts, forest, rows, is_sparse=is_sparse)


def _libraries(model: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(model).__mro__}


def _from_trees(model: Any, missing: float | None, rows: Rows | None) -> tuple[Forest, Predict]:
    libraries = _libraries(model)
    if "xgboost" in libraries:
        forest, predict = from_xgboost(model, missing)
    elif "lightgbm" in libraries:
        forest, predict = from_lightgbm(model)
    elif "catboost" in libraries:
        from .catboost_reader import from_catboost

        return from_catboost(model, rows)
    elif "sklearn" in libraries:
        from .sklearn_reader import from_sklearn

        forest, predict = from_sklearn(model)
    elif type(model).__name__ == "ModelProto":
        require_extra("onnxruntime", package="senspb", extra="onnx")
        from .onnx_reader import from_onnx

        return from_onnx(model)
    else:
        raise InputError(
            f"A {type(model).__name__} is not read. Give a model of XGBoost, LightGBM, CatBoost, "
            "scikit-learn or ONNX, or the path of a saved one."
        )
    if hasattr(model, "predict_proba") and not forest.classes:
        raise InputError(
            f"The {type(model).__name__} has a regressor's objective. Give it its own."
        )
    classes = tuple(np.asarray(getattr(model, "classes_", forest.classes)).tolist())
    return replace(forest, classes=classes), predict


def _edge_case_rows(forest: Forest, count: int = 256) -> Array:
    """Rows of values at and just below the cuts, zeros, missing values, and every category."""
    generator, columns = np.random.default_rng(0), []
    for index, (column, at) in enumerate(zip(forest.columns, forest.splits_by_column, strict=True)):
        odd = [np.nan] if forest.accepts_nan(index) else []
        if column.levels:
            usual = np.array(column.levels)
        else:
            # Drawn from the nodes, so that a cut comes up as often as it is used.
            cuts = forest.nodes.cut[at]
            cuts = cuts[np.isfinite(cuts)].clip(-LARGEST / 2, LARGEST / 2).astype(forest.input_type)
            usual = np.concatenate([cuts, np.nextafter(cuts, -np.inf), [0.0]])
            odd += [
                0.0,
                *(end for end in np.unique(forest.missing_ranges[at]) if abs(end) < LARGEST),
            ]
        values, is_odd = generator.choice(usual, count), generator.random(count) < 0.15
        columns.append(np.where(is_odd, generator.choice(odd, count), values) if odd else values)
    return np.stack(columns, axis=1).astype(np.float64)
