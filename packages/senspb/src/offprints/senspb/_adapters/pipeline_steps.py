"""Which raw column each output of a Pipeline's steps comes from, and by what kind of map."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn import compose, impute, preprocessing
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator

from offprints.shared.errors import InputError

_SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    preprocessing.QuantileTransformer,
    preprocessing.PowerTransformer,
)


class Output(NamedTuple):
    """A column after some steps.

    Attributes:
        source: The raw column on which alone it depends.
        kind: Its finite values are the "raw" ones, "scaled" by a map that never falls, or "encoded"
            from a category.
    """

    source: int
    kind: Literal["raw", "scaled", "encoded"] = "raw"


class Trace:
    """Follows the raw columns through the steps, and refuses any step that mixes or bends them.

    Attributes:
        outputs: The columns that reach the model.
        categories: The labels of each raw column that an encoder reads.
        expects_nan: The raw columns that are imputed, or that have NaN as a category.
    """

    def __init__(self, steps: Iterable[tuple[str, Any]], width: int) -> None:
        self.categories: dict[int, list[Any]] = {}
        self.expects_nan: set[int] = set()
        self.outputs = self._through_all(steps, [Output(at) for at in range(width)])

    def _through_all(self, steps: Iterable[tuple[str, Any]], columns: list[Output]) -> list[Output]:
        for name, step in steps:
            columns = self._through(name, step, columns)
        return columns

    def _through(self, name: str, step: Any, columns: list[Output]) -> list[Output]:
        kind = type(step)  # A subclass may do anything.
        if is_idle(step):
            return columns
        if step == "drop" or not columns:
            return []
        if kind is FrozenEstimator:
            return self._through(name, step.estimator, columns)
        if hasattr(step, "named_steps"):
            return self._through_all(step.steps, columns)
        if kind is compose.ColumnTransformer:
            return self._side_by_side(name, step, columns)
        if isinstance(step, SelectorMixin) and kind.__module__.startswith("sklearn."):
            return [columns[at] for at in step.get_support(indices=True)]
        if kind in (impute.SimpleImputer, impute.MissingIndicator):
            return self._imputed(name, step, columns)
        if kind in (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder):
            return self._encoded(name, step, columns)
        if kind not in _SCALERS:
            raise _refusal(
                name,
                step,
                "is not read. The steps that are read: ColumnTransformer, one-hot and ordinal "
                "encoders, SimpleImputer, scalers and feature selection",
            )
        if getattr(step, "method", None) == "box-cox":
            raise _refusal(name, step, 'takes positive numbers only. Use method="yeo-johnson"')
        return list(map(_scaled, columns))

    def _side_by_side(self, name: str, step: Any, columns: list[Output]) -> list[Output]:
        if min((step.transformer_weights or {}).values(), default=1) < 0:
            raise _refusal(name, step, "has a negative weight, which is not read")
        outputs = []
        for part, transformer, _ in step.transformers_:
            chosen = [columns[at] for at in step._transformer_to_input_indices[part]]
            found = self._through(part, transformer, chosen)
            outputs += map(_scaled, found) if part in (step.transformer_weights or {}) else found
        return outputs

    def _imputed(self, name: str, step: Any, columns: list[Output]) -> list[Output]:
        if isinstance(step.missing_values, int | float) and not np.isnan(step.missing_values):
            raise _refusal(name, step, f"takes {step.missing_values} for missing. Use NaN")
        self.expects_nan |= {column.source for column in columns}
        is_indicator = isinstance(step, impute.MissingIndicator)
        indicator = step if is_indicator else step.indicator_
        flags = [_scaled(columns[at]) for at in indicator.features_] if indicator else []
        if is_indicator:
            return flags
        fills = zip(columns, step.statistics_, strict=True)  # NaN for an empty column, which goes.
        return [column for column, fill in fills if fill == fill] + flags

    def _encoded(self, name: str, step: Any, columns: list[Output]) -> list[Output]:
        is_one_hot = isinstance(step, preprocessing.OneHotEncoder)
        widths: Sequence[int] = step._n_features_outs if is_one_hot else [1] * len(columns)
        outputs = []
        for column, categories, width in zip(columns, step.categories_, widths, strict=True):
            if column.kind == "scaled":
                raise _refusal(
                    name, step, "encodes a scaled column or a missing indicator. Encode first"
                )
            if column.kind == "raw":
                labels = [label for label in categories.tolist() if label == label]
                known = self.categories.get(column.source, [])
                self.categories[column.source] = list(dict.fromkeys(known + labels))
                if len(labels) < len(categories):
                    self.expects_nan.add(column.source)
            outputs += [Output(column.source, "encoded")] * width
        return outputs


def is_idle(step: Any) -> bool:
    """Whether a step leaves the columns as they are. A resampler acts only in training."""
    if type(step) is preprocessing.FunctionTransformer:
        return step.func is None
    return step in (None, "passthrough") or hasattr(step, "fit_resample")


def _scaled(column: Output) -> Output:
    return column if column.kind == "encoded" else Output(column.source, "scaled")


def _refusal(name: str, step: Any, reason: str) -> InputError:
    return InputError(f"The Pipeline's step {name!r}, a {type(step).__name__}, {reason}.")
