"""Read one private cell. Nothing here raises, or looks at another cell: either would leak."""

import math
import re
import unicodedata
from collections.abc import Hashable, Set
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
_WORDS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("false", "f", "no", "n"), 0.0
)
_SPACING = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")  # Between thousands.
_ZERO_FRACTION = re.compile(r"([+-]?\d+)[.,]0{1,2}")
# By the decimal mark: a number that may have the other mark between its thousands.
_FORMS = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}


def normalise_name(text: str) -> str:
    """A name without its case, spacing and Unicode form."""
    return "_".join(unicodedata.normalize("NFKC", text).lstrip("\ufeff").lower().split())


def is_missing(cell: Any) -> bool:
    """Whether a cell is empty, None, NaN or a word such as "n/a"."""
    if isinstance(cell := _decoded(cell), str):
        return cell.strip().lower() in _MISSING
    try:
        return cell is None or bool(cell != cell)
    except (TypeError, ArithmeticError):  # pandas' NA, and a signalling NaN.
        return True
    except ValueError:  # An array.
        return False


def as_number(cell: Any, *, decimals: str = ".") -> float | None:
    """The cell's number, or NaN if it is missing, or None if it cannot be read.

    Yes is 1 and no is 0. Where a mark could be either, as in 1,234, it is decimal if in `decimals`.
    """
    if is_missing(cell):
        return math.nan
    if isinstance(cell := _decoded(cell), str):
        return _parse(unicodedata.normalize("NFKC", cell).strip().lower(), decimals)
    if not isinstance(cell, Real | Decimal | np.bool_) or isinstance(cell, np.timedelta64):
        return None
    try:  # Widening float32's 0.7 would put it below 0.7.
        return float(str(cell) if isinstance(cell, (np.float32, np.float16)) else cell)
    except OverflowError:
        return None


def _parse(text: str, decimals: str) -> float | None:
    if text in _WORDS:
        return _WORDS[text]
    if "." not in decimals or not _is_number(text):
        text = _SPACING.sub("", text.replace("−", "-"))
        marks = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
        if marks:
            mark = "," if marks == [","] or ("," in marks and "," in decimals) else "."
            text = text.replace("," if mark == "." else ".", "").replace(",", ".")
    return float(text) if _is_number(text) else None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def as_labels(cell: Any, separator: str) -> Set[str | None]:
    """The labels in a collection, or in a text with separators between them."""
    if isinstance(cell := _decoded(cell), str):
        return set(map(normalise_name, cell.split(separator))) - {""}
    parts = cell.ravel().tolist() if isinstance(cell, np.ndarray) else cell
    parts = parts if isinstance(parts, list | tuple | set | frozenset) else [parts]
    return {label_of(part) for part in parts} - {""}


def label_of(value: Any) -> str | None:
    """A label as it is matched: empty for a gap, and None if the value cannot be one.

    The code 3 is the same in a column of floats, and a day the same as its midnight.
    """
    if isinstance(value := _decoded(value), str):
        return normalise_name(value)
    if is_missing(value):
        return ""
    if isinstance(value, np.datetime64):
        return normalise_name(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, date):
        is_day = isinstance(value, datetime) and value.time() == time()
        return normalise_name(str(value.date() if is_day else value))
    number = as_number(value)
    return None if number is None else f"{number + 0.0:.15g}"  # Or -0.0 would differ from 0.


def as_word(value: Any) -> str | None:
    """As `label_of`, but the same for 1, "1.0" and "TRUE", as a reader may have converted them."""
    if (label := label_of(value)) is None:
        return None
    return {"true": "1", "false": "0"}.get(label) or _without_zero_fraction(label)


def as_person(cell: Any) -> Hashable | None:
    """The id of the person whose row it is, or None if the cell names no one. An id is its own.

    7, 7.0, "7" and "007" are one person, as a reader may guess the type anew for each chunk.
    """
    if isinstance(cell := _decoded(cell), str):
        text = cell.strip()
        if text.lower() in _MISSING:
            return None
        text = _without_zero_fraction(text)
        return (text.lstrip("0") or "0") if text.isdigit() else text
    if is_missing(cell):
        return None
    if isinstance(cell, Real | Decimal | np.bool_):
        with suppress(ArithmeticError, TypeError, ValueError):  # Infinite, or too long to write.
            if cell == (whole := int(cell)):
                return str(whole)
    if isinstance(cell, dict):  # A struct of Polars or Arrow: an id of several fields.
        cell = tuple(cell.values())
    try:
        hash(cell)
    except (TypeError, ValueError):
        return None
    return cell


def _without_zero_fraction(text: str) -> str:
    """An export may write 7 as 7.0."""
    return match[1] if text.endswith("0") and (match := _ZERO_FRACTION.fullmatch(text)) else text


def _decoded(cell: Any) -> Any:
    """Bytes are text if they are UTF-8, as they are to Arrow."""
    if type(cell) is str or not isinstance(cell, bytes | bytearray | memoryview):
        return cell
    try:
        return bytes(cell).decode()
    except UnicodeError:
        return cell
