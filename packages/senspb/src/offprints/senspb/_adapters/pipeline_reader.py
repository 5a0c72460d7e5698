"""A Pipeline as one forest over its raw columns.

Each column that reaches the trees depends on one raw column, so each split is a split on that. The
fitted steps themselves say which categories go left, and at which number a cut lies.
"""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from offprints.shared.errors import InputError, first_line

from .._math.forest import Array, Column, Forest, Predict, columns_of, labelled_column
from .feed import Feed, predictor
from .pipeline_steps import Output, Trace
from .rows import LARGEST, Rows

_MOST_EXPONENT = 127  # Of 2, in float32.
Steps = Sequence[tuple[str, Any]]


def through_steps(
    model: Any, steps: Steps, inner: Forest, rows: Rows | None, *, is_sparse: bool
) -> tuple[Forest, Predict]:
    """The forest `inner`, which comes after the steps, restated over the model's raw columns."""
    first = steps[0][1]
    names, width = getattr(first, "feature_names_in_", None), first.n_features_in_
    trace = Trace(steps, width)
    if len(trace.outputs) != len(inner.columns):
        raise InputError(
            "The Pipeline's steps do not give the columns that its model was fitted on."
        )
    columns, dtypes = _raw_columns(
        columns_of(None if names is None else list(names), width), trace, inner, rows
    )
    feed = Feed(columns, names, dtypes, is_sparse=is_sparse)
    predict, usual = predictor(model, feed), feed.usual

    def transform(raw: Array) -> Any:
        table = feed(raw)
        try:
            with warnings.catch_warnings(action="ignore"):
                for _, step in steps:
                    table = step.transform(table)
        except ValueError as error:
            raise InputError(f"The model refuses its input: {first_line(error)}") from error
        return table

    refused = _refusing_nan(predict, usual, list(range(width)))
    restated = _Restatement(inner, trace.outputs, columns, transform, usual, refused).forest()
    seen_nan = trace.expects_nan | {trace.outputs[at].source for at in inner.seen_nan}
    if sparse.issparse(transform(usual[None])) and inner.library == "XGBoost":
        seen_nan = trace.expects_nan  # Its splits saw missing values, but those were zeros.
    may_be_sparse = names is None and not is_sparse and not trace.categories
    forest = replace(
        restated,
        seen_nan=frozenset(seen_nan),
        zeros_in_doubt=inner.zeros_in_doubt and may_be_sparse and _takes_sparse(steps, usual),
    )
    return forest, predict


def _takes_sparse(steps: Steps, usual: Array) -> bool:
    """Whether a sparse matrix would reach the model as one."""
    table = sparse.csr_matrix(usual[None])
    try:
        for _, step in steps:
            table = step.transform(table)
    except (TypeError, ValueError):
        return False
    return sparse.issparse(table)


def _raw_columns(
    columns: list[Column], trace: Trace, inner: Forest, rows: Rows | None
) -> tuple[list[Column], dict[int, str]]:
    """The raw columns with their categories, among them those of the rows, and their dtypes."""
    categories, dtypes = dict(trace.categories), {}
    for output, column in zip(trace.outputs, inner.columns, strict=True):
        if column.levels and output.source not in trace.categories:
            if not column.labels or output.kind != "raw":
                raise InputError(
                    f"The model takes {columns[output.source].name!r} for a category, but knows no "
                    "labels. Put an OrdinalEncoder before it."
                )
            categories[output.source], dtypes[output.source] = list(column.labels), "category"
    for at, labels in categories.items():
        columns[at] = labelled_column(columns[at].name, labels)
    if rows is None:
        return columns, dtypes
    read = {output.source for output in trace.outputs}
    for at, place in enumerate(rows.places([column.name for column in columns])):
        if at in trace.categories or (at not in read and rows.has_text(place)):
            labels = categories.get(at, []) + rows.new_labels(columns[at], place)
            columns[at] = labelled_column(columns[at].name, labels)
        elif rows.dtype(place) == "float32":
            dtypes[at] = "float32"  # A scaler then rounds differently.
    return columns, dtypes


def _refusing_nan(predict: Predict, usual: Array, columns: list[int]) -> frozenset[int]:
    """Those of the columns in which NaN is an error."""
    row = usual.copy()
    row[columns] = np.nan
    try:
        predict(row[None])
    except (InputError, TypeError):
        if len(columns) == 1:
            return frozenset(columns)
        halves = columns[::2], columns[1::2]
        return frozenset().union(*(_refusing_nan(predict, usual, half) for half in halves))
    return frozenset()


class _Restatement:
    """Works out each split's raw form, by sending made-up rows through the steps."""

    def __init__(
        self,
        inner: Forest,
        outputs: Sequence[Output],
        columns: Sequence[Column],
        transform: Callable[[Array], Any],
        usual: Array,
        refuses_nan: frozenset[int],
    ) -> None:
        self._columns, self._transform, self._usual = columns, transform, usual
        self._sources, self._refuses_nan = np.array([o.source for o in outputs]), refuses_nan
        self._drops_zeros = inner.library == "XGBoost" and sparse.issparse(transform(usual[None]))
        if self._drops_zeros and inner.missing_range[0] != 0:
            if not np.isnan(inner.missing_range[0]):
                raise InputError(
                    "XGBoost gets sparse rows here, and has its own `missing`. Drop that."
                )
            inner = replace(inner, missing_range=(0.0, 0.0))
        self._inner = inner

    def forest(self) -> Forest:
        """The same trees, with splits on the raw columns."""
        inner, nodes = self._inner, self._inner.nodes
        listed, missing_left = np.full(len(nodes.cut), None), nodes.missing_left.copy()
        reached = self._reached(self._categories_and_nan())
        for output, at in enumerate(inner.splits_by_column):
            levels = self._columns[self._sources[output]].levels or ()
            values = inner.cast(reached[[*range(len(levels)), -1], output])
            left = inner.goes_left(*np.broadcast_arrays(at[:, None], values))
            missing_left[at] = left[:, -1]
            if levels and len(at):
                patterns, kinds = np.unique(left[:, :-1], axis=0, return_inverse=True)
                sets = [frozenset(np.array(levels)[pattern].tolist()) for pattern in patterns]
                listed[at] = np.array(sets, dtype=object)[kinds.ravel()]
        cut, missing_ranges = self._cuts()
        feature = np.where(nodes.feature < 0, -1, self._sources[nodes.feature])
        return replace(
            inner,
            nodes=replace(
                nodes, feature=feature, cut=cut, listed=listed, missing_left=missing_left
            ),
            columns=tuple(self._columns),
            input_type=np.float64,
            listed_go_left=True,
            missing_range=(np.nan, np.nan),
            node_missing_ranges=missing_ranges,
            range_goes_left=nodes.missing_left,
            takes_nan=len(self._refuses_nan) < len(self._columns),
            refuses_nan=self._refuses_nan,
            frame_labels=(),
            learns_from_rows=True,
        )

    def _categories_and_nan(self) -> Array:
        """Rows that hold each column's categories in order, and last NaN."""
        read = set(self._sources.tolist())
        levels = {at: self._columns[at].levels or () for at in read}
        raw = np.tile(self._usual, (1 + max(map(len, levels.values())), 1))
        for at in read:
            raw[: len(levels[at]), at] = levels[at]
        raw[-1, list(read - self._refuses_nan)] = np.nan
        return raw

    def _reached(self, raw: Array) -> Array:
        """What reaches the trees for some raw rows, before their library casts it."""
        places = range(len(self._sources))
        return Rows(self._transform(raw)).matrix(self._inner, places)

    def _cuts(self) -> tuple[Array, Array]:
        """Each numeric split's raw cut, and the raw range that it treats as missing."""
        inner = self._inner
        cut, ranges = np.zeros(len(inner.nodes.cut)), np.full((len(inner.nodes.cut), 2), np.nan)
        low, high = inner.missing_range
        ends = [] if np.isnan(low) else [low, np.nextafter(high, np.inf)]
        splits = {
            output: at
            for output, at in enumerate(inner.splits_by_column)
            if len(at) and not self._columns[self._sources[output]].levels
        }
        targets = {o: np.append(np.unique(inner.nodes.cut[at]), ends) for o, at in splits.items()}
        for output, found in self._least_reaching(targets, len(ends)).items():
            at, cuts = splits[output], targets[output][: len(found) - len(ends)]
            cut[at] = found[np.searchsorted(cuts, inner.nodes.cut[at])]
            if ends and found[-2] < found[-1]:
                blank = max(found[-2], -LARGEST), min(np.nextafter(found[-1], -np.inf), LARGEST)
                ranges[at[inner.nodes.uses_missing_range[at]]] = blank
        return cut, ranges

    def _limits(self, sign: int, sources: Array) -> Array:
        """How far each raw column can go one way before a step overflows, as a power does."""

        def works(columns: Any, exponent: float) -> bool:
            raw = self._usual.copy()
            raw[columns] = sign * 2.0**exponent
            try:
                self._transform(raw[None])
            except InputError:
                return False
            return True

        exponents = np.full(len(self._columns), _MOST_EXPONENT)
        for at in () if works(sources, _MOST_EXPONENT) else sources:
            tried = range(_MOST_EXPONENT + 1)
            exponents[at] = bisect_left(tried, True, key=lambda e, at=at: not works(at, e)) - 1
        return sign * 2.0**exponents

    def _least_reaching(self, targets: dict[int, Array], ends: int) -> dict[int, Array]:
        """For each output's targets, the least raw number that gives as much, by bisection.

        Each target has a cell of its own in one table, so that a step takes one `transform`.
        """
        if not targets:
            return {}
        filled, slots = np.zeros(len(self._columns), dtype=int), []
        for output, values in targets.items():
            slots.append(filled[self._sources[output]] + np.arange(len(values)))
            filled[self._sources[output]] += len(values)
        sizes = list(map(len, slots))
        row, outputs = np.concatenate(slots), np.repeat(list(targets), sizes)
        wanted, raw = (
            np.concatenate(list(targets.values())),
            np.tile(self._usual, (filled.max(), 1)),
        )
        # A sparse matrix drops a zero before the cast, which can make more zeros.
        is_uncast = self._drops_zeros & np.concatenate([np.arange(n) >= n - ends for n in sizes])

        limits = np.stack([self._limits(sign, np.flatnonzero(filled)) for sign in (-1, 1)])

        def reaches(values: Array) -> Array:
            raw[row, self._sources[outputs]] = values
            table = self._transform(raw)
            if sparse.issparse(table):
                found = np.asarray(table.tocsr()[row, outputs], dtype=np.float64).ravel()
            else:
                found = np.asarray(table)[row, outputs].astype(np.float64)
            return np.where(is_uncast, found, self._inner.cast(found)) >= wanted

        return dict(
            zip(
                targets,
                np.split(_bisect(reaches, *limits[:, self._sources[outputs]]), np.cumsum(sizes)),
                strict=False,
            )
        )


def _bisect(holds: Callable[[Array], Array], least: Array, most: Array) -> Array:
    """The least float64 at which each condition holds, or an infinity if it is beyond the limits.

    Floats are in the order of their bits, so 64 steps find it exactly.
    """

    def as_float(keys: Array) -> Array:
        return np.copysign(np.abs(keys).view(np.float64), keys)

    low, high = -np.abs(least).view(np.int64), np.ascontiguousarray(most).view(np.int64)
    always, never = holds(least), ~holds(most)
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = holds(as_float(middle))
        low, high = np.where(found, low, middle), np.where(found, middle, high)
    return np.select([always, never], [-np.inf, np.inf], as_float(high))
