"""Rows from JSON: one object a line, a list of objects, or an object of columns."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError

_GAP = re.compile(r"[\s\ufeff]*")


def json_rows(text: str, path: Path, required: set[str]) -> Iterator[tuple[str, Any]]:
    """Each record, with its line or its place in the list."""
    values = list(_values(text, path))
    rows = _unwrap(values[0][1], required) if len(values) == 1 else None
    if rows is None:
        return iter(values)
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            twice = next(key for key in keys if keys.count(key) > 1)
            raise InputError(f"{path}, line {line}: the key {twice!r} is there twice. Keep one.")
        return dict(pairs)

    decoder = json.JSONDecoder(object_pairs_hook=unique)
    line, counted, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is only found out on the next one.
            cut = error.lineno > line and (error.colno == 1 or error.pos == len(text))
            place = f"line {line}" if cut else f"line {error.lineno}, column {error.colno}"
            problem = "it ends too early" if cut else error.msg.removesuffix(" at")
            raise InputError(
                f"{path}, {place}: this is not valid JSON ({problem}). Correct or remove it."
            ) from error
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {line}: a number is too long, or lists lie too deep in one another. "
                "Correct or remove it."
            ) from error
        yield f"line {line}", value


def _unwrap(document: Any, required: set[str]) -> list[Any] | None:
    """The records of a file that is one JSON value, or None if that value is itself the record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict) and not required & set(document):
        return lists[0]  # {"data": [...]}
    is_columns = len(lists) == len(document) and len({len(column) for column in lists}) == 1
    if is_columns and not any(isinstance(column[0], dict) for column in lists):
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return None
