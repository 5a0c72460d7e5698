"""One-hot groups that the rows show, and columns that may be part of one that nobody named."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile

import numpy as np

from .._adapters.load import Ensemble
from .._math.forest import Array, Forest
from .domain import Domain

# Flags that no row has together are a group if independent ones would have met this often.
_EXPECTED_OVERLAPS = 5
_FLAG_CUTS = (0, 0.5, 1, 2)  # Where the libraries cut a column of 0 and 1.
_FLAG_PREFIXES = ("is", "has", "had", "was", "flag", "num", "n", "column", "col", "feature", "x")


def with_groups(ensemble: Ensemble, domain: Domain, rows: Array | None) -> Domain:
    """The domain with the groups in the rows, apart from columns that it has grouped itself."""
    if rows is None:
        return domain
    columns = ensemble._forest.columns
    is_flag = ((rows == 0) | (rows == 1)).all(axis=0)
    taken = grouped_columns(ensemble, domain)
    flags = [
        at for at in np.flatnonzero(is_flag).tolist() if not columns[at].levels and at not in taken
    ]
    one_hot, at_most_one = list(domain.one_hot), list(domain.at_most_one)
    for candidates in (_by_name, _neighbours, _opposites):
        for group in candidates(ensemble.features, rows, [at for at in flags if at not in taken]):
            if taken.isdisjoint(group):
                taken |= set(group)
                (one_hot if rows[:, group].any(axis=1).all() else at_most_one).append(group)
    return replace(domain, one_hot=one_hot, at_most_one=at_most_one)


def grouped_columns(ensemble: Ensemble, domain: Domain) -> set[int]:
    """The columns of all of a domain's groups."""
    groups = (*domain.one_hot, *domain.at_most_one)
    return {column for group in groups for column in ensemble._columns(group)}


def guessed_columns(ensemble: Ensemble, given: Domain, found: Domain) -> set[int]:
    """The columns of groups that the rows suggest, and that may still be separate flags.

    Only a group whose names share a prefix, and of which each row has one, is beyond doubt.
    """
    guessed = grouped_columns(ensemble, found) - grouped_columns(ensemble, given)
    for group in map(ensemble._columns, found.one_hot):
        if set.intersection(*(set(_prefixes(ensemble.features[at])) for at in group)):
            guessed -= set(group)
    return guessed


def likely_siblings(
    forest: Forest, column: int, known: Collection[int], rows: Array | None
) -> list[int]:
    """The flags whose names or places put them in this column's group, if the rows allow it."""

    def may_be_flag(at: int) -> bool:
        cuts = forest.nodes.cut[forest.splits_by_column[at]]
        is_plain = at not in known and not forest.columns[at].levels
        if rows is not None:
            return is_plain and np.isin(np.nan_to_num(rows[:, at]), (0, 1)).all().item()
        return is_plain and np.isin(cuts.round(4), _FLAG_CUTS).all().item()

    def fits(at: int) -> bool:
        is_apart = rows is None or not (rows[:, at] * rows[:, column] == 1).any()
        return at != column and may_be_flag(at) and is_apart

    if not may_be_flag(column):
        return []
    prefixes = tuple(_prefixes(forest.columns[column].name))
    named = (at for at, other in enumerate(forest.columns) if other.name.startswith(prefixes))
    sides = () if rows is None else (range(column)[::-1], range(column + 1, len(forest.columns)))
    return [*filter(fits, named), *(at for side in sides for at in takewhile(fits, side))]


def _prefixes(name: str) -> list[str]:
    """Each start of a name that ends in a separator, and may be the name of a group."""
    starts = (name[: found.end()] for found in re.finditer(r"[-_=:.\[ ]+(?=.)", name))
    return [start for start in starts if start[:-1].lower() not in _FLAG_PREFIXES]


def _overlaps(rows: Array, group: list[int]) -> float:
    """How often two of some flags would be on together, if they were independent."""
    counts = rows[:, group].sum(axis=0)
    return float(counts.sum() ** 2 - counts @ counts) / 2 / len(rows)


def _by_name(names: tuple[str, ...], rows: Array, flags: list[int]) -> Iterator[list[int]]:
    """Flags such as race_Asian and race_Other, the widest groups first."""
    groups = defaultdict(list)
    for at in flags:
        for prefix in _prefixes(names[at]):
            groups[prefix].append(at)
    for group in sorted(groups.values(), key=len, reverse=True):
        on = rows[:, group].sum(axis=1)
        is_shown = len(group) > 2 or on.min() == 1 or _overlaps(rows, group) >= _EXPECTED_OVERLAPS
        if len(group) > 1 and on.max() <= 1 and is_shown:
            yield group


def _neighbours(names: tuple[str, ...], rows: Array, flags: list[int]) -> Iterator[list[int]]:
    """Runs of flags side by side, as an encoder leaves them in an array.

    Flags with names of their own, such as male and on_leave, must also cover every row.
    """
    remaining = set(flags)
    for first in flags:
        run, shown, on = [], [], np.zeros(len(rows))
        while (at := first + len(run)) in remaining and not on.all() and not on @ rows[:, at]:
            if on.sum() * rows[:, at].mean() >= _EXPECTED_OVERLAPS:
                shown = [*run, at]
            run, on = [*run, at], on + rows[:, at]
        if not all(re.fullmatch(r"\D*\d+", names[at]) for at in shown):
            shown = []
        if on.all() and _overlaps(rows, run) >= _EXPECTED_OVERLAPS:
            shown = run
        if shown:
            remaining -= set(shown)
            yield shown


def _opposites(_: tuple[str, ...], rows: Array, flags: list[int]) -> Iterator[list[int]]:
    """Two flags anywhere, such as male and female, of which each row has one."""
    seen: dict[bytes, int] = {}
    for at in flags:
        other = seen.get((rows[:, at] == 0).tobytes())
        if other is not None and _overlaps(rows, [other, at]) >= _EXPECTED_OVERLAPS:
            yield [other, at]
        seen[(rows[:, at] == 1).tobytes()] = at
