"""The inputs that a verdict is about, as cells: sets of values that no split separates."""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public

from .._adapters.load import LARGEST, Ensemble, Feature
from .._math.forest import Array, Forest

logger = logging.getLogger(__name__)


@public
@dataclass(frozen=True, kw_only=True)
class Domain:
    """Limits on both rows of a pair. Without any, a feature takes every number that float32 holds.

    Attributes:
        bounds: The least and the greatest value of some features. None leaves a side open.
        integers: Features that are whole numbers. With bounds (0, 1) that makes a flag.
        one_hot: Groups of columns, of which exactly one is 1 and the others are 0. If one column
            of a group may differ between the rows, all may.
        at_most_one: The same, where all may be 0, as when the first category was dropped.
    """

    bounds: Mapping[Any, tuple[float | None, float | None]] = field(default_factory=dict)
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
    """

    columns: tuple[int, ...]
    low: Array
    high: Array
    points: Array
    bounds: tuple[float, float] = (-LARGEST, LARGEST)
    is_integer: bool = False
    other: int | None = None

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
        if len(self.low):
            raw, cast = values[:, 0], forest.cast(values[:, 0].clip(-LARGEST, LARGEST))
            cells = (np.searchsorted(self.low, np.nan_to_num(cast), side="right") - 1).clip(min=0)
            inside = (self.low[cells] <= cast) & (cast <= self.high[cells])
            inside &= (self.bounds[0] <= raw) & (raw <= self.bounds[1])
            inside &= (raw == raw.round()) | (not self.is_integer)
        if self.other is not None:
            raw, cells[:] = values[:, 0], self.other
            inside = (
                (max(0, self.bounds[0]) <= raw) & (raw <= self.bounds[1]) & (raw == raw.round())
            )
        for cell, point in enumerate(self.points, len(self.low)):
            same = ((values == point) | (np.isnan(values) & np.isnan(point))).all(axis=1)
            cells[same], inside[same] = cell, True
        return cells, inside


def variables_of(ensemble: Ensemble, domain: Domain, *, allow_missing: bool) -> list[Variable]:
    """Divide the domain into cells. Every column is in one variable, and no cell is empty."""
    forest, integers = ensemble._forest, ensemble._columns(domain.integers)
    if allow_missing and not forest.takes_nan:
        raise InputError("This model refuses NaN, so `allow_missing` cannot be honoured.")
    limits: dict[int, Any] = {ensemble._column(name): ends for name, ends in domain.bounds.items()}
    bounds = [limits.get(index, (-LARGEST, LARGEST)) for index in range(len(forest.columns))]
    variables = [
        _one_hot_variable(ensemble, group, bounds, may_be_off=may_be_off)
        for groups, may_be_off in ((domain.one_hot, False), (domain.at_most_one, True))
        for group in groups
    ]
    grouped = [index for variable in variables for index in variable.columns]
    if twice := [forest.columns[index].name for index in grouped if grouped.count(index) > 1]:
        raise InputError(f"{twice[0]!r} is in two one-hot groups. Keep it in one.")
    for index in sorted(set(range(len(bounds))) - set(grouped)):
        variables.append(
            _column_variable(forest, index, bounds[index], index in integers, allow_missing)
        )
    for variable in variables:
        if not len(variable.low) and np.isnan(variable.points).all():
            name = forest.columns[variable.columns[0]].name
            raise InputError(f"No value of {name!r} is within its bounds. Widen them.")
    _warn_of_sparse_input(
        forest, grouped + [at for at, ends in enumerate(bounds) if ends == (0, 1)]
    )
    return variables


def describe(ensemble: Ensemble, domain: Domain, *, allow_missing: bool) -> str:
    """The whole domain in words."""
    forest = ensemble._forest

    def names(features: Iterable[Feature]) -> str:
        return ", ".join(ensemble.features[index] for index in ensemble._columns(features))

    def span(low: Any, high: Any) -> str:
        ends = (("from", low, -LARGEST), ("up to", high, LARGEST))
        return " ".join(f"{word} {end:.15g}" for word, end, open_end in ends if end != open_end)

    parts = ["finite values, or NaN" if allow_missing else "finite values, and no NaN"]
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


def _warn_of_sparse_input(forest: Forest, flags: list[int]) -> None:
    """Warn if a flag's splits separate only missing from present, as after sparse training."""
    for index in flags if forest.library == "XGBoost" and np.isnan(forest.missing_range[0]) else ():
        at = forest.splits_by_column[index]
        zero, one, missing = (
            forest.goes_left(at, np.full(len(at), value)) for value in (0, 1, np.nan)
        )
        if len(at) and ((zero == one) & (one != missing)).all():
            logger.warning(
                "no split on %r tells 0 from 1, only missing from present. If the model is fed "
                "sparse matrices, whose zeros XGBoost takes for missing, this verdict is not about "
                "them: give `load(model, missing=0)`, or --missing 0.",
                forest.columns[index].name,
            )
            return


def _ends(name: Feature, bounds: Any) -> tuple[float, float]:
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


def _column_variable(
    forest: Forest, index: int, bounds: tuple[float, float], is_integer: bool, allow_missing: bool
) -> Variable:
    missing, at = [math.nan] if allow_missing else [], forest.splits_by_column[index]
    if levels := forest.columns[index].levels:
        points, other = [level for level in levels if bounds[0] <= level <= bounds[1]], None
        # All codes that no split lists behave alike, so one within the bounds stands for them.
        codes = itertools.count(max(0, math.ceil(bounds[0])))
        code = next(candidate for candidate in codes if candidate not in levels)
        if not forest.columns[index].labels and code <= bounds[1]:
            points, other = [*points, code], len(points)
        cells = np.reshape(points + missing, (-1, 1)).astype(float)
        return Variable((index,), np.empty(0), np.empty(0), cells, bounds, other=other)

    def next_float(values: Any, towards: float) -> Array:
        return np.nextafter(np.asarray(values, forest.input_type), towards).astype(np.float64)

    (missing_low, missing_high), cuts = forest.missing_range, forest.nodes.cut[at]
    has_missing_range = forest.nodes.uses_missing_range[at].any() and abs(missing_low) < LARGEST
    if has_missing_range:
        cuts = np.append(cuts, [missing_low, next_float(missing_high, np.inf)])
    cuts = np.unique(cuts)
    cuts = cuts[(cuts > -LARGEST) & (cuts <= LARGEST)]
    if is_integer:
        bounds = float(math.ceil(bounds[0])), float(math.floor(bounds[1]))
    least, most = forest.cast(bounds)
    low = np.maximum(np.append(-LARGEST, cuts), least)
    high = np.minimum(np.append(next_float(cuts, -np.inf), LARGEST), most)
    if is_integer:
        low, high = np.ceil(low), np.floor(high)
    in_missing_range = has_missing_range & (low >= missing_low) & (high <= missing_high)
    middles = np.clip((missing_low + missing_high) / 2, low, high)
    missing_points = middles[in_missing_range & (low <= high)].tolist()
    kept = ~in_missing_range & (low <= high)
    points = np.reshape(missing_points + missing, (-1, 1))
    return Variable((index,), low[kept], high[kept], points, bounds, is_integer)
