"""Tell a spreadsheet's rows of totals and averages from its records, by their label and numbers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError

# These two patterns also work in Arrow's regular expressions.
LABEL = (
    r"(?:(?:grand |sub-? ?)?totals?|total général|totale|totaal|totalt|sum|summe|suma|somme|gesamt"
    r"|gesamtsumme|gesamtergebnis|insgesamt|zwischensumme|razem|итого|всего|合計|合计|总计"
    r"|overall|average|avg|mean|mittelwert|durchschnitt|moyenne|median|minimum|maximum|variance"
    r"|standard deviation|std\.? ?dev|stdev|std)(?: (?:scores?|values?|count))?"
)
NUMBER = r" *[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)? *"

_LABEL = re.compile(rf"\s*{LABEL}[\s:.]*", re.IGNORECASE)
_NO_NAME_OF_A_RECORD = re.compile(r"\s*(grand|sub|zwischen)", re.IGNORECASE)
_NUMBER = re.compile(NUMBER)
_FORMATTED_NUMBER = re.compile(r"[^\w]*\d[\d\W]*|\s*[-–—]?\s*")  # Such as "$1,200", or a dash.
_FEWEST_ROWS = 5  # Below fewer rows, an unlabelled row could be their sum by chance.


@dataclass
class ColumnSum:
    """The numbers in one column so far. As in a spreadsheet, other cells do not count.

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
    """Watches a table's rows go by.

    A row labelled "Total" or the like is skipped if its numbers are the sums or the means of the
    rows above. It is refused if they are not and it stands first or last, where totals do.
    Elsewhere it is a record, such as the word "mean" in a table of words. A last row without a
    label is refused if it is the sum or the mean of the others.

    Attributes:
        columns: The sums of all records but the latest, which is kept apart to be compared.
    """

    def __init__(self, source: str, width: int) -> None:
        self.columns = [ColumnSum() for _ in range(width)]
        self._source = source
        self._at_last_total = [(0, 0.0)] * width  # Each column's count and total then.
        self._latest: tuple[Sequence[str], int] = (), 0
        self._has_rows = False
        self._doubtful: InputError | None = None

    def is_record(self, cells: Sequence[str], line: int) -> bool:
        """Take the next row that is not blank, and say whether to keep it."""
        self._add_latest()
        first = next((index for index, cell in enumerate(cells) if cell.strip()), 0)
        rest = cells[first + 1 :]
        is_labelled = _LABEL.fullmatch(cells[first]) and any(map(str.isdigit, "".join(rest)))
        if is_labelled and all(map(_is_formatted_number, rest)):
            if self._is_summary({i: cell for i, cell in enumerate(cells) if i > first}):
                self._at_last_total = [(column.count, column.total) for column in self.columns]
                return False
            self._doubtful = self._refusal(
                line,
                f"the row {cells[first].strip()!r} looks like a summary, but is no sum or mean",
            )
            if not self._has_rows or _NO_NAME_OF_A_RECORD.match(cells[first]):
                raise self._doubtful
        elif self._doubtful and any(map(_NUMBER.fullmatch, cells)):  # A footnote has no number.
            self._doubtful = None
        self._latest, self._has_rows = (cells, line), True
        return True

    def skip_records(self) -> None:
        """Note that records went by whose numbers the caller adds to `columns` itself."""
        self._has_rows, self._doubtful = True, None

    def check_end(self) -> None:
        """Refuse a last row that may be totals."""
        if self._doubtful:
            raise self._doubtful
        cells, line = self._latest
        filled = [pair for pair in zip(cells, self.columns, strict=False) if pair[0].strip()]
        if all(_equals(cell, column.total, column.count) for cell, column in filled) and any(
            column.count >= _FEWEST_ROWS and abs(column.total) > 2 * column.largest
            for _, column in filled
        ):
            raise self._refusal(line, "this last row is the sum of the rows above it")
        is_unlabelled = filled and not cells[0].strip()
        if is_unlabelled and all(_NUMBER.fullmatch(cell) for cell, _ in filled):
            is_long = all(column.count >= _FEWEST_ROWS for _, column in filled)
            if is_long and self._is_summary(dict(enumerate(cells))):
                raise self._refusal(line, "this last row is the mean of the rows above it")

    def _add_latest(self) -> None:
        for cell, column in zip(self._latest[0], self.columns, strict=False):
            if _NUMBER.fullmatch(cell):
                value = _value(cell)
                column.add(1, value, abs(value))
        self._latest = (), 0

    def _is_summary(self, cells: dict[int, str]) -> bool:
        """Whether each number is a sum or mean, of all rows or of those since the last total."""
        is_telling = False
        for index, cell in cells.items():
            if not any(map(str.isdigit, cell)):
                continue
            column, (count_then, total_then) = self.columns[index], self._at_last_total[index]
            spans = (
                (column.count, column.total),
                (column.count - count_then, column.total - total_then),
            )
            is_sum = any(_equals(cell, total, count) for count, total in spans if count)
            is_mean = any(_equals(cell, total / count, 1) for count, total in spans if count)
            if not (is_sum or is_mean):
                return False
            # A column of equal numbers, or a single row, has a "mean" that any record could have.
            is_telling |= column.count > 1 and abs(_value(cell)) != column.largest
        return is_telling

    def _refusal(self, line: int, problem: str) -> InputError:
        return InputError(
            f"{self._source}, line {line}: {problem}. Delete a row of totals. If it is a record, "
            "save the table as JSON Lines or Parquet."
        )


def _is_formatted_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell))


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def _equals(cell: str, exact: float, count: int) -> bool:
    """Whether a cell shows this sum of `count` numbers, given that all are rounded like it."""
    if not _NUMBER.fullmatch(cell):
        return False
    decimals = re.fullmatch(r".*[.,](\d+) *", cell)
    rounding = 10.0 ** -len(decimals[1]) * (1 + math.sqrt(count)) / 2 if decimals else 0
    return math.isclose(_value(cell), exact, rel_tol=1e-9, abs_tol=rounding)
