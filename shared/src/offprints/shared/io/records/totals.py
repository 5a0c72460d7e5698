"""Tell a spreadsheet's rows of totals and averages from its records, by place and numbers."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...errors import InputError

logger = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # Its line, and its cells.

_SUM = (
    "(?:grand |sub-? ?)?totals?|total général|totale|totaal|totalt|sum|summe|suma|somme|gesamt"
    "|gesamtsumme|gesamtergebnis|insgesamt|zwischensumme|razem|итого|всего|合計|合计|总计|overall"
)
_MEAN = "average|avg|mean|mittelwert|durchschnitt|moyenne"
_OTHER = r"median|minimum|maximum|variance|standard deviation|std\.? ?dev|stdev|std"
# These two patterns also work in Arrow's regular expressions.
LABEL = f"(?:{_SUM}|{_MEAN}|{_OTHER})(?: (?:scores?|values?|count))?"
NUMBER = r" *[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)? *"

_IS_LABEL = re.compile(rf"{LABEL}[\s:.]*").fullmatch
_IS_LABEL_AFTER_ANOTHER = re.compile(r"(min|max|count|n|sd)[\s:.]*").fullmatch  # Max is a name too.
_IS_SUM = re.compile(rf"(?:{_SUM})\b").match
_IS_NUMBER = re.compile(NUMBER).fullmatch
# What else stands in such a row: "$1,200", "3 items", a dash, or "#DIV/0!".
_IS_FIGURE = re.compile(r"\W*\d[\d\W]*(?: \w+)?|\s*[-–—]?\s*|#\S+").fullmatch
_FEWEST_ROWS = 5  # Below fewer rows, an unlabelled row could be their sum by chance.


@dataclass
class ColumnSum:
    """The plain numbers in one column so far. As in a spreadsheet, other cells do not count.

    Attributes:
        largest: The largest absolute value.
    """

    count: int = 0
    total: float = 0.0
    largest: float = 0.0

    def add(self, count: int, total: float, largest: float) -> None:
        """Add several numbers."""
        self.count += count
        self.total += total
        self.largest = max(self.largest, largest)


class Totals:
    """Passes a table's rows on, without those that sum it up.

    A row of a label such as "Total" or "Average" and then only figures is held back until it is
    known whether records follow. If they do, it is one too, as the class "average" is, unless it
    is a subtotal that adds up. At the table's end it is skipped if its numbers are the sums or the
    means, and otherwise refused. A first row, or an unlabelled last one, that sums up the rest is
    refused too.

    Attributes:
        columns: The sums of all records but the latest, which is kept apart to be compared.
        held: The rows that are held back.
    """

    def __init__(self, source: str, width: int) -> None:
        self.columns = [ColumnSum() for _ in range(width)]
        self.held: list[Row] = []
        self._source = source
        self._at_last_subtotal = [(0, 0.0)] * width  # Each column's count and total then.
        self._labels_of_records: set[str] = set()
        self._first: Row | None = None
        self._latest: Row | None = None

    def take(self, row: Row) -> list[Row]:
        """Take the next row that is not blank, and give the rows that are now known as records."""
        is_footnote = self.held and not any(map(_IS_NUMBER, row[1]))
        if is_footnote or self._is_candidate(row):
            self.held.append(row)
            return []
        held, self.held, records = self.held, [], []
        for earlier in held:
            is_subtotal = self._is_candidate(earlier) and _IS_SUM(_label(earlier))
            if is_subtotal and self._adds_up(earlier, means=False):
                self._skip(earlier)
            else:
                records.append(self._keep(earlier))
        return [*records, self._keep(row)]

    def take_bulk(self, last: Row) -> None:
        """Note records without a label. The caller adds all but the last to `columns` itself."""
        self._keep(last)

    def end(self) -> Iterator[Row]:
        """Give the records among the held rows, or refuse a row that may be a summary."""
        self._check_last()
        self._check_first()
        summaries = [row for row in self.held if self._is_candidate(row)]
        confirmed = [row for row in summaries if self._adds_up(row, means=True)]
        if summaries and not confirmed:
            label = _cells_from_label(summaries[0])[0].strip()
            problem = "looks like a summary, but its numbers are not plain sums or means"
            raise self._refusal(summaries[0], f"the row {label!r} {problem}")
        for row in self.held:
            if row in summaries:
                self._skip(row)
            else:
                yield row

    def _is_candidate(self, row: Row) -> bool:
        label = _label(row)
        if not (_IS_LABEL(label) or (self.held and _IS_LABEL_AFTER_ANOTHER(label))):
            return False
        figures = _cells_from_label(row)[1:]
        is_figures = all(_IS_NUMBER(cell) or _IS_FIGURE(cell) for cell in figures)
        has_digits = any(map(str.isdigit, "".join(figures)))
        return is_figures and has_digits and label not in self._labels_of_records

    def _keep(self, row: Row) -> Row:
        self._add_latest()
        self._first, self._latest = self._first or row, row
        if _IS_LABEL(label := _label(row)):
            self._labels_of_records.add(label)
        return row

    def _skip(self, row: Row) -> None:
        self._at_last_subtotal = [(column.count, column.total) for column in self.columns]
        logger.warning(
            "%s, line %d: this row sums others up, and is skipped.", self._source, row[0]
        )

    def _add_latest(self) -> None:
        for cell, column in zip(
            self._latest[1] if self._latest else (), self.columns, strict=False
        ):
            if _IS_NUMBER(cell):
                column.add(1, _value(cell), abs(_value(cell)))
        self._latest = None

    def _adds_up(self, row: Row, *, means: bool) -> bool:
        """Whether each number is a sum or mean, of all records or of those since a subtotal."""
        self._add_latest()
        is_telling = False
        for cell, column, (count_then, total_then) in zip(
            row[1], self.columns, self._at_last_subtotal, strict=False
        ):
            if not any(map(str.isdigit, cell)) or (
                any(map(str.isalpha, cell)) and not _IS_NUMBER(cell)
            ):
                continue
            since = column.count - count_then, column.total - total_then
            spans = [span for span in ((column.count, column.total), since) if span[0] > 1]
            is_sum = any(_equals(cell, total, count) for count, total in spans)
            is_mean = means and any(_equals(cell, total / count, 1) for count, total in spans)
            if not (is_sum or is_mean):
                return False
            # A column of equal numbers has a "mean" that any record could have.
            is_telling |= abs(_value(cell)) != column.largest
        return is_telling

    def _check_last(self) -> None:
        if (last := self._latest) and not self.held:
            filled = [pair for pair in zip(last[1], self.columns, strict=False) if pair[0].strip()]
            if all(column.count >= _FEWEST_ROWS and _IS_NUMBER(cell) for cell, column in filled):
                is_sum = all(_equals(cell, column.total, column.count) for cell, column in filled)
                is_mean = all(
                    _equals(cell, column.total / column.count, 1) for cell, column in filled
                )
                if is_sum and any(abs(column.total) > 2 * column.largest for _, column in filled):
                    raise self._refusal(last, "this last row is the sum of the rows above it")
                if (
                    is_mean
                    and not last[1][0].strip()
                    and any(abs(_value(cell)) != column.largest for cell, column in filled)
                ):
                    raise self._refusal(last, "this last row is the mean of the rows above it")

    def _check_first(self) -> None:
        self._add_latest()
        if (first := self._first) and _IS_LABEL(label := _label(first)) and _IS_SUM(label):
            pairs = [
                pair for pair in zip(first[1], self.columns, strict=False) if _IS_NUMBER(pair[0])
            ]
            if pairs and all(
                _equals(cell, column.total - _value(cell), column.count) for cell, column in pairs
            ):
                raise self._refusal(first, "this first row is the sum of the rows below it")

    def _refusal(self, row: Row, problem: str) -> InputError:
        return InputError(
            f"{self._source}, line {row[0]}: {problem}. Delete it, or if it is a record, move it "
            "between two others."
        )


def _cells_from_label(row: Row) -> Sequence[str]:
    cells = row[1]
    return cells[next((index for index, cell in enumerate(cells) if cell.strip()), 0) :]


def _label(row: Row) -> str:
    """The first cell that is not blank, in lower case."""
    return _cells_from_label(row)[0].strip().lower()


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def _equals(cell: str, exact: float, count: int) -> bool:
    """Whether a cell shows this sum of `count` numbers, given that all are rounded like it."""
    if not _IS_NUMBER(cell):
        return False
    decimals = re.fullmatch(r".*[.,](\d+) *", cell)
    rounding = 10.0 ** -len(decimals[1]) * (1 + math.sqrt(count)) / 2 if decimals else 0
    return math.isclose(_value(cell), exact, rel_tol=1e-9, abs_tol=rounding)
