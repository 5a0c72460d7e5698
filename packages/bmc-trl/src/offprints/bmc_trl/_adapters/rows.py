"""Users' rows, checked and with their answers in `chosen` and `rejected`."""

from collections.abc import Mapping, Sequence

from offprints.shared.io.pair_reader import ORIGIN, PairReader
from offprints.shared.io.pairs import PAIR_LAYOUTS, SIDES, as_pair, pair_layouts, renamed

from .._method.request import Row


def fill_missing_columns(rows: Sequence[Row]) -> list[Row]:
    """Give all rows every column, so that a missing prompt does not pass for an implicit one."""
    blank = dict.fromkeys(name for row in rows for name in row)
    return [{**blank, **row} for row in rows]


def read_pairs(
    rows: Sequence[Row],
    places: Sequence[str],
    *,
    columns: Mapping[str, str] | None = None,
    drop: bool = False,
) -> tuple[list[Row], list[str]]:
    """The rows with their answers in `chosen` and `rejected`, and their locations.

    A row that no trainer would take is refused, or left out if `drop`.
    """
    pair_layouts(columns)
    placed = [{**row, ORIGIN: place} for row, place in zip(rows, places, strict=True)]
    reader = PairReader(chat=False, columns=columns, drop_bad_rows=drop)
    valid = {pair[ORIGIN] for pair in reader.rows(placed, places[0])}
    kept = [index for index, place in enumerate(places) if place in valid]
    return [_with_sides(renamed(rows[i], columns)) for i in kept], [places[i] for i in kept]


def _with_sides(row: Row) -> Row:
    """Answers of text stay as they are, beside their query. Messages get TRL's shape."""
    layout = next(names for names in PAIR_LAYOUTS if row.keys() >= set(names))
    if all(isinstance(row[name], str) for name in layout):
        sides = dict(zip(layout, SIDES, strict=True))
        return {sides.get(name, name): value for name, value in row.items()}
    pair = as_pair(row)
    repeated = ["prompt"] if isinstance(row.get("prompt"), list) else []  # The answers may hold it.
    read = {*layout, *repeated} - pair.keys()
    return {name: value for name, value in row.items() if name not in read} | pair
