"""Through every reader, one more person is refused, or adds only their own valid records."""

import csv
import gzip
import io
import itertools
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from offprints.poset_knorm import Mechanism, Poset
from offprints.poset_knorm._adapters import private_csv
from offprints.poset_knorm._adapters.cells import as_number
from offprints.shared.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

POSET = Poset.join(
    Poset.from_skip_logic({"daily": "smokes"}),
    Poset.from_thresholds({"age": [2, 1000]}),
    Poset.from_taxonomy({"pet": ["chèvre", "1"]}, column="kind", per_record="one"),
    implies=[("1", "smokes"), ("age>=1000", "chèvre")],
)
COLUMNS = ["id", "region", "smokes", "daily", "age", "kind", "note"]
VALID = {
    (smokes, daily, old, ancient, pet, goat, one, 1)
    for smokes, daily, old, ancient, pet, goat, one in itertools.product((0, 1), repeat=7)
    if max(daily, one) <= smokes and ancient <= min(old, goat) and goat + one <= pet
}
SUMS = {1: {(0,) * 8} | VALID}  # What a person may add, by their most records.
SUMS[2] = {tuple(np.add(a, b)) for a in SUMS[1] for b in SUMS[1]}
MECHANISMS = [
    Mechanism(POSET, epsilon=1, max_records=most, repair=repair, **groups)
    for most in SUMS
    for repair in ("close", "clear")
    for groups in ({}, {"by": "region", "groups": ["n", "s"]})
]

PIECES = ["1", "0", "yes", "2,5", "1,234", '"', "\n", "\r", ",", ";", " ", "|", "chèvre", "Total"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=3).map("".join)
ANY = TEXT | st.floats() | st.lists(TEXT, max_size=2) | st.sampled_from(
    [None, pd.NA, pd.NaT, 10**5000, 1j, b"1", b"\xff", Decimal("sNaN"), Decimal("NaN"), Fraction(1),
     np.ones(2), {}, True, 1, "\ud800", np.timedelta64(1)]
)  # fmt: skip
WORDS = ["1", "0", "", "Yes"]
READABLE = [
    WORDS,
    WORDS,
    ["", "1", "2.5", "2.5", "3000"],
    ["", "", "pet", "chèvre", "1"],
    ["", "a,b"],
]


@st.composite
def neighbours(draw, odd):
    """Some people's rows, and those of one more. A few cells are odd."""

    def row(person, region):
        cells = [person, region, *(draw(st.sampled_from(values)) for values in READABLE)]
        if draw(st.integers(0, 5)) == 5:
            cells[draw(st.integers(1, len(cells) - 1))] = draw(odd)
        return cells

    others = [
        row(*pair) for pair in draw(st.lists(st.sampled_from(["an", "bs", "cn"]), max_size=4))
    ]
    return others, [row("z", g) for g in draw(st.lists(st.sampled_from("nnns"), max_size=3))]


def as_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([COLUMNS, *rows])
    return text.getvalue()


def saved(path, content):
    path.write_bytes(content)
    return path


def as_table(rows):
    columns = zip(*rows, strict=True) if rows else [[]] * len(COLUMNS)
    return pa.table(
        [pa.array([c or None for c in cells], pa.string()) for cells in columns], COLUMNS
    )


def as_parquet(rows, folder):
    pyarrow.parquet.write_table(as_table(rows), folder / "rows.parquet", row_group_size=2)
    return folder / "rows.parquet"


def as_objects(rows):
    array = np.empty((len(rows), len(COLUMNS)), dtype=object)
    for row, place in np.ndindex(array.shape):
        array[row, place] = rows[row][place]
    return pd.DataFrame(array, columns=COLUMNS, dtype=object)


OF_TEXT = {
    "csv": lambda rows, folder: saved(folder / "rows.csv", as_text(rows).encode()),
    "quoted, with semicolons": lambda rows, folder: saved(
        folder / "rows.csv", as_text(rows, delimiter=";", quoting=csv.QUOTE_ALL).encode("utf-16")
    ),
    "gzip": lambda rows, folder: saved(
        folder / "rows.tsv.gz", gzip.compress(as_text(rows, delimiter="\t").encode())
    ),
    "parquet": as_parquet,
    "arrow": lambda rows, _: as_table(rows),
    "polars": lambda rows, _: pl.from_arrow(as_table(rows)),
    "pandas": lambda rows, _: as_table(rows).to_pandas(),
    "categories": lambda rows, _: as_table(rows).to_pandas().astype("category"),
    "frames": lambda rows, _: [as_table(rows[:2]), as_table(rows[2:])],
}
OF_ANY = {
    "objects": lambda rows, _: as_objects(rows),
    "columns": lambda rows, _: {c: [row[at] for row in rows] for at, c in enumerate(COLUMNS)},
    "mappings": lambda rows, _: [dict(zip(COLUMNS, row, strict=True)) for row in rows],
}


def loaded(mechanism, records, **options):
    """The true counts of each group, or None if they are refused."""
    try:
        return mechanism.load(records, **options)._counts
    except InputError:
        assert options.get("strict") is not False
        return None


def assert_adds_their_own(mechanism, read, others, added, **options):
    places = random.Random(len(others)).sample(range(len(others + added)), len(added))
    remaining, extra = iter(others), iter(added)
    together = [next(extra if at in places else remaining) for at in range(len(others + added))]
    before, after, alone = (
        loaded(mechanism, read(r), **options) for r in (others, together, added)
    )
    if before is None or after is None:
        return False
    change = after - before
    assert alone is None or change.tolist() == alone.tolist()
    assert np.count_nonzero(change.any(axis=1)) <= 1
    assert tuple(change.sum(axis=0)) in SUMS[mechanism.max_records]
    return bool(change.any() and before.any())


@pytest.mark.parametrize("strict", [None, False])
@pytest.mark.parametrize("reader", OF_TEXT | OF_ANY)
def test_a_person_adds_only_their_own_valid_records(reader, strict, tmp_path):
    telling = []

    @settings(max_examples=50, derandomize=True)
    @given(neighbours(ANY if reader in OF_ANY else TEXT), st.sampled_from(MECHANISMS))
    def check(rows, mechanism):
        def read(rows):
            return (OF_TEXT | OF_ANY)[reader](rows, tmp_path)

        telling.append(assert_adds_their_own(mechanism, read, *rows, person="id", strict=strict))

    check()
    assert sum(telling) >= 5  # Refusing everything would prove nothing.


NUMBERS = st.sampled_from([0, 0, 1, 1, 1, None, 3000])


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint16(), pa.float32()], ids=str)
@settings(max_examples=40)
@given(st.lists(st.tuples(*[NUMBERS] * 4), min_size=1, max_size=6), st.sampled_from([None, False]))
def test_a_row_of_numbers_adds_one_valid_record(kind, rows, strict):
    def table(rows):
        arrays = [pa.array([row[at] for row in rows], kind) for at in range(4)]
        return pa.table(arrays, COLUMNS[2:6])

    readers = [
        table,
        lambda rows: pl.from_arrow(table(rows)),
        lambda rows: table(rows).to_pandas().convert_dtypes(),
        lambda rows: np.array(rows, dtype=float).reshape(-1, 4),
        lambda rows: rows,
    ]
    for read in readers:
        assert_adds_their_own(MECHANISMS[0], read, rows[1:], rows[:1], strict=strict)
    found = [loaded(MECHANISMS[0], read(rows), strict=strict) for read in readers]
    assert len(set(map(str, found))) == 1


RAW = st.sampled_from(
    ["1", "0", "", "x", '"', '""', '"1"', ' "1"', '"1" ', '"x', 'x"', "Total", "\0"]
)
LINES = st.lists(RAW, min_size=2, max_size=4).map(",".join) | st.sampled_from(
    ["1,x,1", "0,,0", '1,"x\ny",0', "", ",,", "a,note,b", "\ufeffa,note,b", "\ufeff1,x,1", " "]
)
PLAIN = Mechanism(Poset(["a", "b"]), epsilon=1)


@settings(max_examples=200)
@given(
    st.lists(LINES.filter(lambda line: "\n" not in line), min_size=1, max_size=5), st.integers(0)
)
@example(['1,"x,1', "1,x,1", '1,5",1'], 0)
def test_any_line_of_a_file_is_refused_or_adds_one_record(tmp_path_factory, lines, at):
    """No CSV writer has made this file."""
    path, at = tmp_path_factory.getbasetemp() / "lines.csv", at % len(lines)
    before, after = (
        loaded(PLAIN, saved(path, "\n".join(["a,note,b", *found]).encode()))
        for found in (lines[:at] + lines[at + 1 :], lines)
    )
    if before is not None and after is not None:
        *change, total = (after - before)[0]
        assert min(change) >= 0 and max(change) <= total <= 1


@settings(max_examples=200)
@given(st.lists(LINES, max_size=8), st.sampled_from([{}, {"multiline": True}, {"strict": False}]))
def test_a_file_reads_alike_in_bulk_by_row_and_in_any_pieces(tmp_path_factory, lines, options):
    path = tmp_path_factory.getbasetemp() / "pieces.csv"
    saved(path, "\n".join(["a,note,b", *lines]).encode())
    found = [loaded(PLAIN, path, **options)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private_csv, "_PIECE", 3)
        found.append(loaded(PLAIN, path, **options))
        patch.setattr(private_csv, "_MOST_LINES_ADDED", 0)
        patch.setattr(private_csv._Table, "in_bulk", lambda *_: None)
        found.append(loaded(PLAIN, path, **options))
    assert len(set(map(str, found))) == 1


DIGITS = st.lists(st.sampled_from([*"0123.,-+e _x", "234", "999", "inf", "nan", "(1)"]), max_size=5)
STEPS = [-1e300, -1, 0, 0.1, 1, 1.234, 2, 100, 1234, 1e300]


@settings(max_examples=200)
@given(st.lists(DIGITS.map("".join), min_size=1, max_size=3), st.sampled_from(".,"))
def test_numbers_in_bulk_are_those_of_each_cell_alone(cells, decimal):
    mechanism = Mechanism(Poset.from_thresholds({"x": STEPS}), epsilon=1)
    numbers = [as_number(cell, decimals=decimal) for cell in cells]
    expected = [sum(n is not None and n >= step for n in numbers) for step in STEPS]
    assert (
        loaded(mechanism, {"x": cells}, decimal=decimal, strict=False)[0, :-1].tolist() == expected
    )
    assert (loaded(mechanism, {"x": cells}, decimal=decimal) is None) == (None in numbers)


@pytest.mark.parametrize("column", [list, np.array, pa.array], ids=["list", "NumPy", "Arrow"])
def test_one_negative_zero_changes_no_equal_cell(column):
    mechanism = Mechanism(Poset.from_taxonomy({0: None}, column="x"), epsilon=1)
    assert loaded(mechanism, {"x": column([-0.0, 0.0, 0.0])}, strict=False).tolist() == [[3, 3]]
