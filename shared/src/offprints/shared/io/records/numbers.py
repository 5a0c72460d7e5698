"""A column's numbers, whether its decimals follow a point or a comma."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from ...errors import InputError
from .record import Record

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("", "na", "n/a", "#n/a", "null"), math.nan)
# Full-width forms, and the minus sign.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_SPACING = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")  # Between thousands.
# By the decimal mark: a number that may have the other mark between its thousands.
_FORMS = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_EITHER_MARK = re.compile(r"[+-]?\d+[.,]\d{3}")
SAMPLE_ROWS = 1000  # How many rows of the other columns may settle a column's decimal mark.


def column_numbers(records: Sequence[Record], name: str) -> list[float]:
    """The values under a name. An empty cell is NaN, and true and false are 1 and 0."""
    values = [record.fields.get(name) for record in records]
    sample = (value for record in records[:SAMPLE_ROWS] for value in record.fields.values())

    def where(row: int) -> str:
        return f"{records[row].where}: {name}"

    mark = decimal_mark(enumerate(values), lambda: decimal_marks_of(sample), where)
    return [parse_number(value, mark, row, where) for row, value in enumerate(values)]


def parse_number(value: object, mark: str, row: int, where: Callable[[int], str]) -> float:
    """One cell, in a column whose decimal mark is `mark`. `where` names the cell in a row."""
    if value is None or isinstance(value, bool | float):
        return math.nan if value is None else float(value)
    text = _normalised(value)
    if text in _WORDS:
        return _WORDS[text]
    fits = _FORMS[mark].fullmatch(text)
    if fits or mark == "." or "." not in text:
        plain = text.replace("," if mark == "." else ".", "").replace(",", ".") if fits else text
        try:
            return float(plain)
        except ValueError:
            pass
    raise InputError(
        f"{where(row)} is {value!r:.40}, which is no number like the others. "
        "Write it like 1234.5, or leave it empty."
    )


def decimal_mark(
    cells: Iterable[tuple[int, object]],
    table_marks: Callable[[], set[str]],
    where: Callable[[int], str],
) -> str:
    """A column's decimal mark: that of its first number which can have only one.

    Args:
        cells: The column's rows and values. Those without any mark may be left out.
        table_marks: Gives the marks of all columns, which decide if every number is like 1,234.
        where: Names the column's cell in a row.
    """
    is_doubtful, first_comma = False, None
    for row, value in cells:
        if mark := _only_mark(text := _normalised(value)):
            return mark
        if _EITHER_MARK.fullmatch(text):
            is_doubtful = True
            if "," in text and first_comma is None:
                first_comma = row, text
    if is_doubtful and len(marks := table_marks()) == 1:
        return min(marks)
    if first_comma:
        raise InputError(
            f"{where(first_comma[0])} is {first_comma[1]}, whose comma may mark decimals or "
            "thousands. Write numbers like 1234.5."
        )
    return "."


def decimal_marks_of(values: Iterable[object]) -> set[str]:
    """The marks of those texts that are numbers and can have only one."""
    texts = {value.strip() for value in values if isinstance(value, str)}
    return set(filter(None, map(_only_mark, texts)))


def _normalised(value: object) -> str:
    return _SPACING.sub("", str(value).translate(_TO_ASCII).strip().lower())


def _only_mark(text: str) -> str | None:
    marks = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
    return marks[0] if len(marks) == 1 and any(map(str.isdigit, text)) else None
