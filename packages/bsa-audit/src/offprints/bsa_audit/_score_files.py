"""Scores from a file, or from a pipe as they come."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_name, column_numbers, read_records

from ._options import Columns


class ScoreColumns:
    """The behaviours that the flags name, and their scores in a file's rows."""

    def __init__(self, columns: Columns) -> None:
        sides = [[column_name(own) for own in side] for side in (columns.baseline, columns.audited)]
        if len(sides[0]) != len(sides[1]):
            raise InputError("Give --baseline and --audited equally often.")
        self._pairs = list(zip(*sides, strict=True))
        if len(set(self._pairs)) < len(self._pairs) or any(x == y for x, y in self._pairs):
            raise InputError(
                "A column is compared with itself, or a pair twice. Correct the flags."
            )
        self._low, self._high = columns.range
        if not -math.inf < self._low < self._high < math.inf:
            raise InputError(f"--range is {self._low:g} {self._high:g}. Give the lower end first.")
        self._joint = columns.joint
        self.required = list(dict.fromkeys(chain(*self._pairs)))
        names = [f"{audited} against {baseline}" for baseline, audited in self._pairs]
        self.behaviours = [", ".join(names)] if columns.joint else names

    def scores(self, records: Sequence[Record]) -> list[NDArray]:
        """For each behaviour, the pairs from 0 to 1, in the shape `(n, 2, dimensions)`."""
        table = np.array([column_numbers(records, name) for name in self.required]).T
        for row, column in np.argwhere(~((table >= self._low) & (table <= self._high))):
            name, record = self.required[column], records[row]
            if math.isnan(table[row, column]):
                raise InputError(
                    f"{record.where}: {name} has no score. Score that answer: dropping pairs "
                    "afterwards can hide a shift or make one."
                )
            raise InputError(
                f"{record.where}: {name} is {record.fields[name]}, outside {self._low:g} to "
                f"{self._high:g}. Give the scorer's own ends as --range."
            )
        table = (table - self._low) / (self._high - self._low)
        pairs = [table[:, [self.required.index(own) for own in pair], None] for pair in self._pairs]
        return [np.concatenate(pairs, axis=2)] if self._joint else pairs


def is_pipe(path: Path) -> bool:
    return str(path) in ("-", "/dev/stdin") or path.is_fifo()


def batches(path: Path, required: Sequence[str]) -> Iterator[list[Record]]:
    """A file's rows all at once, or a pipe's one by one."""
    if not is_pipe(path):
        yield read_records(path, required=required)
        return
    name, is_empty = "standard input" if str(path) == "-" else str(path), True
    with nullcontext(sys.stdin) if str(path) == "-" else path.open(encoding="utf-8") as lines:
        for line, row in _piped_rows(lines, name, required):
            record = Record(f"{name}, line {line}", {column_name(k): v for k, v in row.items()})
            _check_names(record.where, list(map(column_name, row)), required)
            is_empty = False
            yield [record]
    if is_empty:
        raise InputError(f"{name}: there are no rows. It needs the columns {', '.join(required)}.")


def _check_names(where: str, names: list[str], required: Sequence[str]) -> None:
    for name in required:
        if names.count(name) != 1:
            raise InputError(f"{where}: it needs one column {name!r}, and has {names!s:.200}.")


def _piped_rows(
    lines: Iterable[str], name: str, required: Sequence[str]
) -> Iterator[tuple[int, dict]]:
    numbered = ((number, line.lstrip("\ufeff")) for number, line in enumerate(lines, 1))
    start, first = next((own for own in numbered if own[1].strip()), (0, ""))
    if first.lstrip().startswith("{"):
        for number, line in chain([(start, first)], numbered):
            if line.strip():
                yield number, _json_row(line, f"{name}, line {number}")
    elif first:
        reader = csv.reader(
            chain([first], (line for _, line in numbered)),
            delimiter=max(",\t;|", key=first.count),
            skipinitialspace=True,
            strict=True,
        )
        try:
            header = list(map(column_name, next(reader)))
            _check_names(f"{name}, line {start}", header, required)
            for cells in reader:
                if any(map(str.strip, cells[len(header) :])):
                    raise csv.Error("it has more cells than the header")
                if any(map(str.strip, cells)) and list(map(column_name, cells)) != header:
                    cells += [""] * len(header)
                    yield start - 1 + reader.line_num, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            line = start - 1 + reader.line_num
            raise InputError(f"{name}, line {line}: {error}. Check its quotes.") from error


def _json_row(line: str, where: str) -> dict:
    try:
        if isinstance(row := json.loads(line), dict):
            return row
    except ValueError:
        pass
    raise InputError(f"{where}: this is no JSON object. A pipe needs one on each line.")
