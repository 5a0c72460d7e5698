"""The inputs that a verdict is about, as cells: sets of values that no split separates."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._adapters.load import Ensemble, Feature
from .._adapters.rows import LARGEST
from .._math.forest import Array, Column, Forest


@public
@dataclass(frozen=True, kw_only=True)
class Domain:
    """Limits on both rows of a pair. Without any, a feature takes every number that float32 holds.

    Attributes:
        bounds: The least and the greatest value of some features. None leaves a side open.
            For categories that are texts, a list of the labels that are allowed.
        integers: Features that are whole numbers. With bounds (0, 1) that makes a flag.
        one_hot: Groups of columns, of which exactly one is 1 and the others are 0. If one column
            of a group may differ between the rows, all may. More groups are found in the rows.
        at_most_one: The same, where all may be 0, as when the first category was dropped.
    """

    bounds: Mapping[Any, Any] = field(default_factory=dict)
    integers: Sequence[Feature] = ()
    one_hot: Sequence[Sequence[Feature]] = ()
    at_most_one: Sequence[Sequence[Feature]] = ()

    def __post_init__(self) -> None:
        """Keep plain tuples, so that equal domains are equal."""
        plain: dict[str, Any] = {
            "bounds": {name: _ends(name, ends) for name, ends in self.bounds.items()},
            "integers": _features(self.integers),
        }
        for name in ("one_hot", "at_most_one"):
            groups = _features(getattr(self, name))
            if not all(
                isinstance(group, Iterable) and not isinstance(group, str) for group in groups
            ):
                raise InputError(f"`{name}` is {groups!r:.60}. Give a list of lists of columns.")
            plain[name] = tuple(map(tuple, groups))
        vars(self).update(plain)


def _features(given: Any) -> tuple:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


@dataclass(frozen=True, eq=False)
class Variable:
    """A column, or a one-hot group. Its cells are its intervals in order, and then its points.

    Attributes:
        columns: Those of the model.
        low: Each interval's least value, as the library casts it.
        high: Its greatest.
        points: Cells outside that order, such as NaN or a category: `(points, columns)`.
        bounds: The user's, before any cast.
        is_integer: Whether it takes whole numbers only.
        other: The point that stands for every category that no split lists, if there is one.
        blanks: The ranges of numbers, treated as missing, for which its first points stand.
    """

    columns: tuple[int, ...]
    low: Array
    high: Array
    points: Array
    bounds: tuple[float, float] = (-LARGEST, LARGEST)
    is_integer: bool = False
    other: int | None = None
    blanks: Sequence[Sequence[float]] = ()

    def __len__(self) -> int:
        return len(self.low) + len(self.points)

    @property
    def is_pinned(self) -> bool:
        """Whether the domain leaves it only one value."""
        is_range = len(self.low) > 0 or self.other is not None
        return len(self) == 1 and (not is_range or self.bounds[0] == self.bounds[1])

    def value(self, cell: int, forest: Forest) -> Any:
        """Values for its columns that lie in a cell. In an interval, it is one with few digits."""
        if cell >= len(self.low):
            return self.points[cell - len(self.low)]
        low, high = float(self.low[cell]), float(self.high[cell])
        near = min(max(0.0, low), high)
        if near == 0:
            return 0.0
        # Round the end that is nearer to zero away from zero, to ever more digits, until it fits.
        # At least two digits are kept, so that a value in an open interval stays close to its cut.
        first = 1 - math.floor(math.log10(max(abs(near), 1e-3)))
        outwards = math.ceil if near > 0 else math.floor
        # A cut at a whole or a half number most likely separates whole numbers.
        whole = [0] if first > 0 and abs(2 * near - round(2 * near)) < 1e-6 else []
        for digits in [*whole, *range(first, 1 if self.is_integer else first + 16)]:
            value = round(outwards(near * 10.0**digits) / 10.0**digits, digits)
            if low <= forest.cast(value) <= high and self.bounds[0] <= value <= self.bounds[1]:
                return value
        return min(max(near, self.bounds[0]), self.bounds[1])

    def cells(self, rows: Array, forest: Forest) -> tuple[Array, Array]:
        """Each row's cell, or one near it, and whether the row's values are in the domain."""
        values = rows[:, list(self.columns)]
        cells, inside = np.zeros(len(rows), dtype=np.int64), np.zeros(len(rows), dtype=bool)
        raw, cast = values[:, 0], forest.cast(values[:, 0])
        is_allowed = (self.bounds[0] <= raw) & (raw <= self.bounds[1])
        is_allowed &= (raw == raw.round()) | (not self.is_integer)
        if len(self.low):
            cells = (np.searchsorted(self.low, np.nan_to_num(cast), side="right") - 1).clip(min=0)
            inside = (self.low[cells] <= cast) & (cast <= self.high[cells]) & is_allowed
        if self.other is not None:
            cells[:], inside = self.other, is_allowed & (raw >= 0) & (raw == raw.round())
        for cell, (low, high) in enumerate(self.blanks, len(self.low)):
            same = (low <= cast) & (cast <= high) & is_allowed
            cells[same], inside[same] = cell, True
        # Equal values have equal bytes, once NaN and -0 have one form each.
        both = np.nan_to_num(np.vstack([self.points, values]), nan=np.inf) + 0.0
        keys = np.ascontiguousarray(both).view(f"V{both[0].nbytes}" if both.shape[1] > 1 else float)
        kinds = np.unique(keys.ravel(), return_inverse=True)[1]
        point_of_kind = np.full(len(both), -1)
        point_of_kind[kinds[: len(self.points)]] = np.arange(len(self.points))
        points = point_of_kind[kinds[len(self.points) :]]
        return np.where(points < 0, cells, len(self.low) + points), inside | (points >= 0)


def variables_of(ensemble: Ensemble, domain: Domain, with_nan: Collection[int]) -> list[Variable]:
    """Divide the domain into cells. Every column is in one variable, and no cell is empty."""
    forest, integers = ensemble._forest, ensemble._columns(domain.integers)
    limits: dict[int, Any] = {ensemble._column(name): ends for name, ends in domain.bounds.items()}
    levels = {index: _levels_within(forest.columns[index], ends) for index, ends in limits.items()}
    bounds = [
        limits[index] if index in limits and levels[index] is None else (-LARGEST, LARGEST)
        for index in range(len(forest.columns))
    ]
    variables = [
        _one_hot_variable(ensemble, group, bounds, may_be_off=may_be_off)
        for groups, may_be_off in ((domain.one_hot, False), (domain.at_most_one, True))
        for group in groups
    ]
    grouped = [index for variable in variables for index in variable.columns]
    if twice := [forest.columns[index].name for index in grouped if grouped.count(index) > 1]:
        raise InputError(f"{twice[0]!r} is in two one-hot groups. Keep it in one.")
    for index in sorted(set(range(len(bounds))) - set(grouped)):
        missing, column = [math.nan] if index in with_nan else [], forest.columns[index]
        if column.levels:
            variables.append(
                _categorical_variable(column, index, levels.get(index), bounds[index], missing)
            )
        else:
            variables.append(
                _numeric_variable(forest, index, bounds[index], index in integers, missing)
            )
    for variable in variables:
        if not len(variable.low) and np.isnan(variable.points).all():
            name = forest.columns[variable.columns[0]].name
            raise InputError(f"No value of {name!r} is within its bounds. Widen them.")
    return variables


def describe(ensemble: Ensemble, domain: Domain, with_nan: Collection[int]) -> str:
    """The whole domain in words."""
    forest = ensemble._forest

    def names(features: Iterable[Feature]) -> str:
        return ", ".join(ensemble.features[index] for index in ensemble._columns(features))

    def span(*limits: Any) -> str:
        if isinstance(limits[0], str):
            return f"one of {', '.join(limits)}"
        low, high = limits
        ends = (("from", low, -LARGEST), ("up to", high, LARGEST))
        return " ".join(f"{word} {end:.15g}" for word, end, open_end in ends if end != open_end)

    parts = ["finite values, or NaN" if with_nan else "finite values, and no NaN"]
    if 0 < len(with_nan) < len(forest.columns):
        parts[0] += f" in {names(sorted(with_nan))}"
    if forest.missing_range[0] == forest.missing_range[1]:
        parts.append(f"{forest.missing_range[0]:g} counts as missing")
    if any(column.labels for column in forest.columns):
        parts.append("known categories only")
    parts += [f"{names([name])} {span(*ends) or 'open'}" for name, ends in domain.bounds.items()]
    if not domain.bounds:
        parts.append("no bounds")
    if domain.integers:
        parts.append(f"whole numbers: {names(domain.integers)}")
    parts += [f"exactly one of {names(group)}" for group in domain.one_hot]
    return "; ".join(parts + [f"at most one of {names(group)}" for group in domain.at_most_one])


def _levels_within(column: Column, limits: tuple) -> list[float] | None:
    """The levels whose labels the bounds allow, or None if the column has no labels."""
    labelled = list(zip(column.labels or (), column.levels or (), strict=False))
    if isinstance(limits[0], str):
        known = {str(label): level for label, level in labelled}
        if unknown := [label for label in limits if label not in known]:
            advice = (
                f"It has {', '.join(known):.120}."
                if known
                else "Give (least, greatest), or --bounds age=18:90."
            )
            raise InputError(f"{column.name!r} has no category {unknown[0]!r}. {advice}")
        return [known[label] for label in limits]
    if column.has_text_labels:
        raise InputError(
            f"The categories of {column.name!r} are texts. As its bounds, list those that are "
            f"allowed, such as [{str(labelled[0][0])!r}]."
        )
    return (
        [level for label, level in labelled if limits[0] <= label <= limits[1]]
        if labelled
        else None
    )


def _ends(name: Feature, bounds: Any) -> tuple:
    if (labels := _features(bounds)) and all(isinstance(label, str) for label in labels):
        return tuple(sorted(set(labels)))
    try:
        low, high = bounds
        low = -LARGEST if low is None else float(low)
        high = LARGEST if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (low <= high and low <= LARGEST and high >= -LARGEST):
        raise InputError(f"The bounds of {name!r} are {bounds!r}. Give (least, greatest).")
    return max(low, -LARGEST), min(high, LARGEST)


def _one_hot_variable(
    ensemble: Ensemble, group: Sequence[Feature], bounds: list[Any], *, may_be_off: bool
) -> Variable:
    if not (columns := ensemble._columns(group)):
        raise InputError("A one-hot group is empty. Name its columns.")
    points = np.eye(len(columns) + may_be_off, len(columns))
    low, high = np.array([bounds[index] for index in columns]).T
    points = points[((low <= points) & (points <= high)).all(axis=1)]
    return Variable(tuple(columns), np.empty(0), np.empty(0), points)


def _categorical_variable(
    column: Column,
    index: int,
    levels: list[float] | None,
    bounds: tuple[float, float],
    missing: list[float],
) -> Variable:
    known, other = column.levels or (), None
    points = (
        [level for level in known if bounds[0] <= level <= bounds[1]] if levels is None else levels
    )
    if not column.labels:
        # All codes that no split lists behave alike, so one within the bounds stands for them.
        codes = itertools.count(max(0, math.ceil(bounds[0])))
        if (code := next(code for code in codes if code not in known)) <= bounds[1]:
            points, other = [*points, code], len(points)
    cells = np.reshape(points + missing, (-1, 1)).astype(float)
    return Variable((index,), np.empty(0), np.empty(0), cells, bounds, other=other)


def _numeric_variable(
    forest: Forest, index: int, bounds: tuple[float, float], is_integer: bool, missing: list[float]
) -> Variable:
    def next_float(values: Any, towards: float) -> Array:
        return np.nextafter(np.asarray(values, forest.input_type), towards).astype(np.float64)

    at = forest.splits_by_column[index]
    ranges = forest.missing_ranges[at]
    starts, ends = np.unique(ranges[np.abs(ranges[:, 0]) <= LARGEST], axis=0).T
    cuts = np.unique(np.concatenate([forest.nodes.cut[at], starts, next_float(ends, np.inf)]))
    cuts = cuts[(cuts > -LARGEST) & (cuts <= LARGEST)]
    if is_integer:
        bounds = float(math.ceil(bounds[0])), float(math.floor(bounds[1]))
    least, most = forest.cast(bounds)
    low = np.maximum(np.append(-LARGEST, cuts), least)
    high = np.minimum(np.append(next_float(cuts, -np.inf), LARGEST), most)
    if is_integer:
        low, high = np.ceil(low), np.floor(high)
    low, high = low[low <= high], high[low <= high]
    is_blank = ((low[:, None] >= starts) & (high[:, None] <= ends)).any(axis=1)
    blanks = np.column_stack([low, high])[is_blank].tolist()
    points = np.reshape([min(max(0.0, start), end) for start, end in blanks] + missing, (-1, 1))
    return Variable(
        (index,), low[~is_blank], high[~is_blank], points, bounds, is_integer, blanks=blanks
    )
