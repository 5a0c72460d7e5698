"""Rows from JSON: one object a line, a list of objects, or an object of columns."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..text import TextReader, content_suffix, is_pipe
from .record import Layouts, column_name

_GAP = re.compile(r"[\s\ufeff]*")


class _DuplicateKeyError(Exception):
    pass


def json_rows(reader: TextReader, path: Path, layouts: Layouts) -> Iterator[tuple[str, int, Any]]:
    """Each record, after "line" or "record" and its number."""
    start, line = [], reader.line
    if not is_pipe(path):  # A pipe's first record must not wait to see whether it is the only one.
        text = reader.readline() if starts_with_whole_value(reader) else reader.read()
        start = list(parse_values(text, reader.name, line))
    if len(start) == 1 and not reader.peek():
        is_lines = content_suffix(path) in (".jsonl", ".ndjson")
        if (rows := _unwrap(start[0][1], set(chain(*layouts)), is_lines=is_lines)) is not None:
            return (("record", number, row) for number, row in enumerate(rows, 1))
    return (("line", line, value) for line, value in chain(start, _line_by_line(reader)))


def starts_with_whole_value(reader: TextReader) -> bool:
    """Whether the next line is JSON by itself, as in JSON Lines. The line is not used up."""
    try:
        list(parse_values(reader.peek(), reader.name, reader.line))
    except InputError:
        return False
    return True


def parse_values(text: str, source: str, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values in a text that starts on `line`, each with the line on which it starts."""
    counted = end = 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = line + text.count("\n", start, error.pos)
            # A line that was cut short is only found out on the next one.
            is_cut = at > line and (error.colno == 1 or error.pos == len(text))
            place = f"line {line}" if is_cut else f"line {at}, column {error.colno}"
            problem = "it ends too early" if is_cut else error.msg.removesuffix(" at")
            raise InputError(
                f"{source}, {place}: this is not valid JSON ({problem}). Correct or remove it."
            ) from error
        except _DuplicateKeyError as key:
            raise InputError(
                f"{source}, line {line}: the key {key.args[0]!r} is there twice. Keep one."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{source}, line {line}: a number is too long, or lists lie too deep in one "
                "another. Correct or remove it."
            ) from error
        yield line, value


def _line_by_line(reader: TextReader) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(reader, reader.line):
        yield from parse_values(text, reader.name, line)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _DuplicateKeyError(next(key for key in keys if keys.count(key) > 1))
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _unwrap(document: Any, names: set[str], *, is_lines: bool) -> list[Any] | None:
    """The records of a file that is one JSON value, or None if that value is itself the record.

    Args:
        names: The columns that the caller looks for.
        is_lines: The file is JSON Lines, where an object is a record unless it cannot be one.
    """
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    has_names = bool(names & set(map(column_name, document)))
    if is_lines and (has_names or not names):
        return None
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict) and not has_names:
        return lists[0]  # {"data": [...]}
    is_columns = len(lists) == len(document) and len({len(column) for column in lists}) == 1
    if is_columns and not any(isinstance(column[0], dict) for column in lists):
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return None
