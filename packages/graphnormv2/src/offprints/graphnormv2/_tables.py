"""One graph from a table of edges and a table of nodes."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offprints.shared.errors import InputError
from offprints.shared.io.records import Record, column_name, column_numbers, read_records

from ._files import Loaded, both_ways

logger = logging.getLogger(__name__)

_PARTS = {"train": 0, "val": 1, "test": 2, "": -1} | {"training": 0, "valid": 1, "validation": 1}
_NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null")


def read_tables(
    edges: Path, features: Path | None, ignore: Sequence[str], *, in_order: bool = False
) -> Loaded:
    """Edges have a source, a target and perhaps a weight; nodes a name, features, label, split."""
    links = read_records(edges, required=["source", "target"])
    rows = read_records(features, required=["node"]) if features else []
    names = [[_name(link, "source"), _name(link, "target")] for link in links]
    numbers = {} if rows else {name: n for n, name in enumerate(sorted(set().union(*names)))}
    for row in rows:
        if (name := _name(row, "node")) in numbers:
            raise InputError(f"{row.where}: the node {name!r:.40} is there twice. Keep one row.")
        numbers[name] = len(numbers)
    for link, pair in zip(links, names, strict=True):
        if unknown := [name for name in pair if name not in numbers]:
            raise InputError(
                f"{link.where}: the node {unknown[0]!r:.40} is not in {features}. Add it there."
            )
    is_weighted = any("weight" in link.fields for link in links)
    weights = _numbers(links, ["weight"])[:, 0] if is_weighted else np.ones(len(links))
    if (weights < 0).any():
        where = links[int(weights.argmin())].where
        raise InputError(f"{where}: the weight is {weights.min():g}. Give one of at least 0.")
    ends = np.array([[numbers[source], numbers[target]] for source, target in names])
    edge_index, weights = both_ways(ends, weights, lambda row: links[row].where)

    present = list(dict.fromkeys(name for row in rows for name in row.fields))
    skipped = [column_name(name) for name in ignore]
    if absent := [name for name in skipped if name not in present]:
        raise InputError(f"--ignore {absent[0]}: the file of --features has no such column.")
    # A trained model needs the file's order. For a new one, that order must not change the result.
    kept = [name for name in (present if in_order else sorted(present)) if name not in skipped]
    columns = [name for name in kept if name not in ("node", "label", "split")]
    loaded = Loaded(
        len(numbers),
        edge_index,
        weights if is_weighted else None,
        features=_numbers(rows, columns) if columns else None,
        labels=_labels(rows) if "label" in kept else None,
        parts=np.array([_part(row) for row in rows]) if "split" in kept else None,
    )
    if len(alone := np.setdiff1d(np.arange(len(rows)), ends)):  # A row of totals, perhaps.
        first = rows[alone[0]]
        logger.warning(
            "%s: %.40r is kept as a node without edges (of which there are %d).",
            first.where,
            _name(first, "node"),
            len(alone),
        )
    return loaded


def _text(record: Record, column: str) -> str:
    """Spreadsheets write the same whole number as 3 in one file and as 3.0 in another."""
    value = record.fields.get(column)
    text = unicodedata.normalize("NFC", "" if value is None else str(value)).strip()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def _name(record: Record, column: str) -> str:
    if not (name := _text(record, column)):
        raise InputError(f"{record.where}: {column} is empty. Name a node there.")
    return name


def _numbers(records: Sequence[Record], columns: Sequence[str]) -> NDArray[np.float64]:
    try:
        values = np.array([[each.fields.get(name) for name in columns] for each in records], float)
    except (ValueError, TypeError):  # Decimal commas and the like need the careful reader.
        values = np.column_stack([_column(records, name) for name in columns])
    if (broken := ~np.isfinite(values)).any():
        row, column = np.argwhere(broken)[0]
        raise InputError(
            f"{records[row].where}: {columns[column]} is empty or not finite. Give a number."
        )
    return values


def _column(records: Sequence[Record], name: str) -> list[float]:
    try:
        return column_numbers(records, name)
    except InputError as error:
        advice = "" if name == "weight" else f" If it is no feature, pass --ignore {name}."
        raise InputError(str(error).replace(", or leave it empty", "") + advice) from None


def _labels(rows: Sequence[Record]) -> NDArray[np.int64]:
    texts = [_text(row, "label").casefold() for row in rows]
    for row, text in zip(rows, texts, strict=True):
        if re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?", text):
            raise InputError(f"{row.where}: the label is {text}. Give a class, or --ignore label.")
    classes = {text: n for n, text in enumerate(sorted(set(texts) - set(_NO_LABEL)))}
    return np.array([classes.get(text, -1) for text in texts])


def _part(row: Record) -> int:
    if (text := _text(row, "split").lower()) not in _PARTS:
        raise InputError(f"{row.where}: split is {text!r:.40}. Use train, val, test or nothing.")
    return _PARTS[text]
