"""A column's numbers, whether its decimals follow a point or a comma."""

import math
import re
from collections.abc import Sequence

from ..errors import InputError
from ._read import Record

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("", "na", "n/a", "#n/a", "null"), math.nan)
# Full-width forms, and the minus sign.
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_SPACING = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")  # Between thousands.
# By the decimal mark: a number that may have the other mark between its thousands.
_FORMS = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{other}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}


def column_numbers(records: Sequence[Record], name: str) -> list[float]:
    """The values under a name. An empty cell is NaN, and true and false are 1 and 0."""
    values = [record.fields.get(name) for record in records]
    texts = [_SPACING.sub("", str(own).translate(_PLAIN).strip().lower()) for own in values]
    mark = _decimal_mark(records, name, texts)
    numbers = []
    for record, value, text in zip(records, values, texts, strict=True):
        if value is None or isinstance(value, bool | float):
            numbers.append(math.nan if value is None else float(value))
            continue
        if _FORMS[mark].fullmatch(text):
            text = text.replace("," if mark == "." else ".", "").replace(",", ".")
        elif "." in text and mark == ",":
            text = "two marks"
        try:
            numbers.append(_WORDS[text] if text in _WORDS else float(text))
        except ValueError:
            raise InputError(
                f"{record.where}: {name} is {value!r:.40}, which is no number like the others. "
                "Write it like 1234.5, or leave it empty."
            ) from None
    return numbers


def _decimal_mark(records: Sequence[Record], name: str, texts: list[str]) -> str:
    """The column's own, or if each of its numbers could have either, that of the other columns."""
    if own := next(filter(None, map(_only_mark, texts)), None):
        return own
    pairs = zip(records, texts, strict=True)
    doubtful = [(own, text) for own, text in pairs if re.fullmatch(r"[+-]?\d+[.,]\d{3}", text)]
    others = (value for record in records[:1000] if doubtful for value in record.fields.values())
    marks = {_only_mark(value.strip()) for value in others if isinstance(value, str)} - {None}
    if len(marks) == 1:
        return marks.pop() or "."
    for record, text in doubtful:
        if "," in text:
            raise InputError(
                f"{record.where}: {name} is {text}, whose comma may mark decimals or thousands. "
                "Write numbers like 1234.5."
            )
    return "."


def _only_mark(text: str) -> str | None:
    marks = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
    return marks[0] if len(marks) == 1 and any(map(str.isdigit, text)) else None
