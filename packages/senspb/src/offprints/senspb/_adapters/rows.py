"""The user's real rows, from an array or a DataFrame to numbers in the model's column order."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.io.records import column_name

from .._math.forest import Array, Column
from .load import Ensemble

logger = logging.getLogger(__name__)

_MISSING_LABELS = ("", "nan", "None", "<NA>")


def as_matrix(ensemble: Ensemble, rows: Any) -> Array:
    """An array or a DataFrame as numbers, in the model's order of columns."""
    columns = ensemble._forest.columns
    if hasattr(rows, "columns"):
        rows = _from_frame(ensemble, rows)
    try:
        matrix = np.array(rows, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"`rows` must hold numbers, and codes for categories: {error}") from error
    if matrix.ndim != 2 or matrix.shape[1] != len(columns) or not len(matrix):
        raise InputError(f"`rows` has shape {matrix.shape}. Give (rows, {len(columns)}).")
    return matrix


def has_feature_names(ensemble: Ensemble) -> bool:
    """Whether the model was fitted with names for its columns."""
    names = enumerate(ensemble.features)
    return any(name not in (f"f{index}", f"Column_{index}") for index, name in names)


def levels_of(column: Column, labels: Iterable[Any]) -> list[float]:
    """The numbers that stand for categories. One that the model does not know is NaN."""
    known = dict(zip(column.labels or (), column.levels or (), strict=True))
    known |= {str(label): level for label, level in known.items()}
    labels = [None if str(label) in _MISSING_LABELS else label for label in labels]
    if unknown := [label for label in labels if label is not None and label not in known]:
        logger.warning(
            "%d rows have a %s that the model does not know, such as %r. They count as missing.",
            *(len(unknown), column.name, unknown[0]),
        )
    return [known.get(label, np.nan) for label in labels]


def _from_frame(ensemble: Ensemble, frame: Any) -> Any:
    columns, names = ensemble._forest.columns, list(frame.columns)
    if has_feature_names(ensemble):
        found = {column_name(str(name)): name for name in names} | {name: name for name in names}
        names = [found.get(column.name, found.get(column_name(column.name))) for column in columns]
        if None in names:
            absent = columns[names.index(None)].name
            raise InputError(f"`rows` has no column {absent!r}, which the model needs.")
    if len(names) != len(columns):
        raise InputError(f"`rows` has {len(names)} columns, and the model {len(columns)}.")
    values = [frame[name].to_numpy() for name in names]
    stored = ensemble._forest.frame_labels
    places = [at for at, name in enumerate(names) if str(frame[name].dtype) == "category"]
    for index, labels in zip(places, stored, strict=True) if len(places) == len(stored) else ():
        codes = frame[names[index]].cat.set_categories(labels).cat.codes.to_numpy()
        values[index] = np.where(codes < 0, np.nan, codes)
    for index, column in enumerate(columns):
        if column.labels:
            values[index] = levels_of(column, values[index].tolist())
    return np.column_stack(values)
