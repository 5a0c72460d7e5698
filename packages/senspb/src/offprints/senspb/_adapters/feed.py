"""From rows of numbers back to what a scikit-learn model takes, and to its predictions."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from offprints.shared.errors import InputError, first_line

from .._math.forest import Array, Column, Predict


class Feed:
    """Makes rows of numbers into what a model was fitted on: names, labels and dtypes.

    Args:
        columns: The raw columns.
        names: Their names, if the model was fitted with some.
        dtypes: "category" or "float32", for the columns that have those.
        is_sparse: Whether it is given sparse matrices.
    """

    def __init__(
        self, columns: Sequence[Column], names: Any, dtypes: dict[int, str], *, is_sparse: bool
    ) -> None:
        self.columns, self.is_sparse, self._names, self._dtypes = columns, is_sparse, names, dtypes
        self.as_objects = False
        self.usual = np.array([(column.levels or (1.0,))[0] for column in columns])  # A valid row.

    def __call__(self, rows: Array) -> Any:
        """The model's input for these rows."""
        values = {at: self._values(at, rows[:, at]) for at in range(len(self.columns))}
        if self._names is None or not find_spec("pandas"):
            table = np.column_stack(list(values.values()))
            return sparse.csr_matrix(table) if self.is_sparse else table
        import pandas

        series = {}
        for at, name in enumerate(self._names):
            if self._dtypes.get(at) == "category":
                series[name] = pandas.Categorical(values[at], categories=self.columns[at].labels)
            else:
                series[name] = pandas.Series(values[at], dtype=values[at].dtype)
        return pandas.DataFrame(series)

    def _values(self, at: int, levels: Array) -> Array:
        column = self.columns[at]
        if column.labels and column.labels != column.levels:
            labels = np.array([*column.labels, np.nan], dtype=object)
            return labels[np.nan_to_num(levels, nan=-1).astype(int)]
        if self.as_objects:
            return levels.astype(object)
        return levels.astype(np.float32) if self._dtypes.get(at) == "float32" else levels


def predictor(model: Any, feed: Feed) -> Predict:
    """The predictions of the whole model, through all of its steps."""
    predict = model.predict_proba if hasattr(model, "predict_proba") else model.predict

    def replay(rows: Array) -> Array:
        try:
            with warnings.catch_warnings(action="ignore"):  # About unknown categories and names.
                return np.reshape(predict(feed(rows)), (len(rows), -1))
        except ValueError as error:
            raise InputError(f"The model refuses its input: {first_line(error)}") from error

    try:
        replay(feed.usual[None])
    except TypeError:  # An encoder that was fitted on numbers in an object array takes no floats.
        feed.as_objects = True
    return replay
