"""Real rows, from which a search starts, and to which a pair is kept as close as it can be."""

from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from ._ensemble import Ensemble
from ._forest import Array, Column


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


def has_own_names(ensemble: Ensemble) -> bool:
    """Whether the model was fitted with names for its columns."""
    names = enumerate(ensemble.features)
    return any(name not in (f"f{index}", f"Column_{index}") for index, name in names)


def level_of(column: Column, label: Any) -> float:
    """The number that stands for a category, or NaN for one that the model does not know."""
    for level, known in zip(column.levels or (), column.labels or (), strict=True):
        if label == known or str(label) == str(known):
            return level
    return np.nan


def _from_frame(ensemble: Ensemble, frame: Any) -> Any:
    columns, names = ensemble._forest.columns, list(frame.columns)
    if has_own_names(ensemble):
        found = {}
        for name in names:
            try:
                found[ensemble._column(str(name))] = name
            except InputError:
                continue  # Such as the target.
        if absent := [own.name for index, own in enumerate(columns) if index not in found]:
            raise InputError(f"`rows` has no column {absent[0]!r}, which the model needs.")
        names = [found[index] for index in range(len(columns))]
    if len(names) != len(columns):
        raise InputError(f"`rows` has {len(names)} columns, and the model {len(columns)}.")
    values = [frame[name].to_numpy() for name in names]
    for index, column in enumerate(columns):
        if column.labels:
            texts, places = np.unique(values[index].astype(str), return_inverse=True)
            firsts = values[index][np.unique(places, return_index=True)[1]]
            levels = [
                np.nan if text == "<NA>" else level_of(column, own)
                for text, own in zip(texts, firsts, strict=True)
            ]
            values[index] = np.array(levels)[places]
    return np.column_stack(values)
