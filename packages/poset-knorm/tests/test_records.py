"""What records count for, and what is left of them if they are read silently."""

import io
import math
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from offprints.poset_knorm import Mechanism, Poset
from offprints.poset_knorm._adapters.cells import as_person

pytestmark = pytest.mark.filterwarnings("error")

SURVEY = Poset(["smokes", "daily", "heavy"], [("heavy", "daily"), ("daily", "smokes")])
ROWS = [[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1]]
FRAME = pd.DataFrame(ROWS, columns=SURVEY.elements)
MIXED = Poset.join(
    SURVEY,
    Poset.from_thresholds({"age": [2, 1000]}),
    Poset.from_taxonomy({"pet": ["chèvre", "1"]}, column="kind"),
)


def counts(records, poset=SURVEY, person=None, strict=False, multiline=False, **options):
    """The true counts and the total: at this ε, the noise rounds to 0."""
    release = Mechanism(poset, epsilon=1e9, **options).release(
        records, person=person, strict=strict, multiline=multiline
    )
    return [*release.counts.values(), release.total]


@pytest.fixture
def file(tmp_path):
    def write(content, encoding="utf-8"):
        path = tmp_path / "records.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


SOURCES = {
    "frame": lambda: FRAME,
    "other columns": lambda: FRAME.assign(x=2).iloc[:, ::-1].rename(columns=str.upper),
    "booleans": lambda: FRAME.astype("boolean").mask(FRAME == 0),
    "nullable": lambda: FRAME.astype("Int64").mask(FRAME == 0),
    "words": lambda: FRAME.map({0: "No", 1: " YES"}.get).astype("category"),
    "chunks": lambda: (FRAME[:1], FRAME[1:1], FRAME[1:]),
    "columns": lambda: FRAME.to_dict("list"),
    "dicts": lambda: iter(FRAME.to_dict("records")),
    "series": lambda: (row for _, row in FRAME.iterrows()),
    "named tuples": lambda: FRAME.itertuples(),
    "structured": lambda: FRAME.to_records(),
    "array": lambda: np.array(ROWS),
    "masked": lambda: np.ma.array(np.ones((4, 3)), mask=1 - np.array(ROWS)),
    "matrix": lambda: np.array(ROWS).view(np.matrix),
    "arrow": lambda: pa.table(FRAME.astype("Int64").mask(FRAME == 0)),
    "polars": lambda: pl.DataFrame(FRAME.to_dict("list")),
    "pandas on Arrow": lambda: FRAME.mask(FRAME == 0).convert_dtypes(dtype_backend="pyarrow"),
    "arrow booleans": lambda: pa.table(FRAME.astype("boolean").mask(FRAME == 0)),
    "a slice of chunks": lambda: pa.concat_tables([SOURCES["arrow booleans"]()] * 5).slice(13, 4),
    "polars words": lambda: pl.DataFrame(FRAME.map({1: "y"}.get).astype("string").to_dict("list")),
    "polars enum": lambda: SOURCES["polars words"]().cast(pl.Enum(["y", "unused"])),
    "polars objects": lambda: pl.DataFrame(
        [pl.Series(c, FRAME[c].tolist(), pl.Object) for c in FRAME]
    ),
    "polars Int128": lambda: SOURCES["polars"]().cast(pl.Int128),
    "a reader of batches": lambda: SOURCES["arrow"]().to_reader(max_chunksize=3),
    "bytes": lambda: np.array(ROWS).astype("S"),
    "big-endian": lambda: np.array(ROWS, dtype=">i4"),
    "lists": lambda: ROWS,
    "sets": lambda: [{"smokes", "daily"}, {"smokes"}, set(), {"heavy"}],
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_counts(source):
    for strict in (None, False):
        assert counts(SOURCES[source](), strict=strict) == [3, 2, 1, 4]


def test_no_records_are_records_too(file):
    for records in ([], FRAME[:0], np.empty((0, 3)), file("smokes,daily,heavy\n")):
        assert counts(records) == [0, 0, 0, 0]


def test_each_record_is_repaired_alone():
    records = np.array([[0, 0, 1], [1, 0, 1], [1, 1, 0]])
    assert counts(records) == [3, 3, 2, 3]
    assert counts(records, repair="clear") == [2, 1, 0, 3]
    assert records.sum() == 5


def test_a_person_keeps_their_first_rows_across_batches():
    rows = np.arange(600_000)
    frame = pd.DataFrame({"who": rows % 1000, "smokes": 1, "daily": rows < 1000, "heavy": 0})
    assert counts(frame, person="who", max_records=3) == [3000, 1000, 0, 3000]
    assert counts(frame, person=frame["who"]) == [1000, 1000, 0, 1000]


def test_rows_of_no_one_are_left_out():
    ids = ["a", " a", None, "", "NA", math.nan, pd.NA, ["list"], "b"]
    assert counts([{"smokes"}] * 9, person=ids) == [2, 0, 0, 2]


def test_one_missing_id_does_not_merge_long_ones():
    ids = pd.array([2**60, 2**60 + 1, None], dtype="Int64")
    assert counts(FRAME[:3].assign(id=ids), person="id")[-1] == 2


def test_a_bound_that_cannot_be_enforced_is_announced(caplog):
    assert counts(FRAME, max_records=2) == [3, 2, 1, 4]
    assert "any 2 rows" in caplog.text


def test_thresholds_and_categories_are_read_from_their_columns():
    rows = [
        {"age": 2, "kind": "Chèvre | 1"},
        {"age": "1 000,5", "kind": ["pet"]},
        {"age": Decimal("1.9"), "kind": 1.0},
        {"age": None, "kind": "fish"},
        {"age": "２．５", "kind": "1.0"},
    ]
    assert dict(zip(MIXED.elements, counts(rows, MIXED), strict=False)) == {
        **dict.fromkeys(SURVEY.elements, 0),
        **{"age>=2": 3, "age>=1000": 1, "pet": 4, "chèvre": 1, "1": 3},
    }


@pytest.mark.parametrize(
    ("separator", "cell", "number"),
    [
        (",", '"1,234"', 1234),
        (",", '"1,5"', 1.5),
        (",", '"1,234.5"', 1234.5),
        (";", "1,234", 1.234),
        (";", "1.234,5", 1234.5),
        (";", "1.234", 1.234),
        (";", "1.234.567", 1234567),
        ("\t", "−1'234", -1234),
    ],
)
def test_a_number_is_read_by_the_separator_alone(separator, cell, number, file):
    poset = Poset.from_thresholds({"x": [number, number + 1e-4]})
    assert counts(file(f"x{separator}y\n{cell}{separator}0\n"), poset) == [1, 0, 1]


def test_the_user_settles_a_mark_that_could_be_either(file):
    mechanism = Mechanism(Poset.from_thresholds({"x": [2]}), epsilon=1e9)
    path = file("x;y\n1.234;0\n1.234;0\n1,234;0\n1.5;0\n1,5;0\n")
    releases = [mechanism.release(path, decimal=mark, strict=False) for mark in (None, ".", ",")]
    assert [release.counts["x>=2"] for release in releases] == [0, 1, 2]


CLEAN = "smokes,daily,heavy\n1,1,0\n1,0,0\n0,0,0\n1,1,1\n"
FILES = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n") + "\x1a",
    "Mac": CLEAN.replace("\n", "\r").strip(),
    "semicolons": CLEAN.replace(",", ";").replace("1", "1,0"),
    "a header of two lines": CLEAN.replace("\n", ",\n").replace("heavy,", 'heavy,"Any\ncomment"'),
    "blank rows": ",,\n\n" + CLEAN.upper().replace(",", ", ") + ",,\n\n",
    "quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "joined": CLEAN.replace("0,0,0", "\ufeffsmokes,daily,heavy\n0,0,0"),
    "spaces, as R writes them": '"smokes" "daily" "heavy"' + CLEAN[18:].replace(",", " "),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, file):
    assert counts(file(FILES[name]), strict=True) == [3, 2, 1, 4]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["chevre", "chèvre"])
def test_another_encoding_is_refused_and_spends_nothing(encoding, name, file):
    mechanism = Mechanism(Poset.from_taxonomy({"chèvre": None}, column="kind"), epsilon=1)
    path = file("kind\n" + f"{name}\n" * 5000 + "chèvre\n", encoding)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        mechanism.release(path)
    assert mechanism.spent == 0


def test_short_rows_and_spare_separators_are_read_silently(file):
    assert counts(file("smokes,daily,heavy\n1,1\n1\n0\n1,1,1,,\n")) == [3, 2, 1, 4]


def test_a_nul_in_a_valid_file_stops_nothing(file):
    assert counts(file(CLEAN.replace("1,0,0", "1,\0,0"))) == [3, 2, 1, 4]


WITH_IDS = "id,smokes,daily,heavy\na,1,1,0\nb,1,0,0\nc,0,0,0\nd,1,1,1\n"


@pytest.mark.parametrize("person", [None, "id"])
@pytest.mark.parametrize(
    "row",
    ["Total,3,2,1", '"Grand total:",3,,', "MITTELWERT,0.75,0.5,0.25", ",Sum,2,1", "Avg,75%,,"],
)
def test_a_row_of_totals_is_no_record_wherever_it_stands(row, person, file):
    for text in (f"{WITH_IDS}{row}\n", WITH_IDS.replace("a,1", f"{row}\na,1")):
        assert counts(file(text), person=person) == [3, 2, 1, 4]
        with pytest.raises(ValueError, match="looks like totals"):
            counts(file(text), person=person, strict=None)


def test_an_answer_that_is_spelt_like_a_label_counts(file):
    path = file("health,smokes,daily,heavy\naverage,1,1,0\ngood,1,0,0\n")
    health = Poset.from_taxonomy({"average": None, "good": None}, column="health")
    assert counts(path, Poset.join(health, SURVEY), strict=True) == [1, 1, 2, 1, 0, 2]
    assert counts(path) == [2, 1, 0, 2]
    with pytest.raises(ValueError, match=r"line 2: it looks like totals"):
        counts(path, strict=True)


def test_a_sum_of_numbers_is_known_by_its_label_in_place_of_an_id(file):
    path, ages = file("id,age\na,30\nb,40\nTotal,70\n"), Poset.from_thresholds({"age": [35]})
    assert counts(path, ages, person="id") == [1, 2]


def test_a_stray_quote_does_not_swallow_the_rows_below(file):
    assert counts(file(CLEAN.replace("1,0,0", '1,"0,0\n1,0,0'))) == [3, 2, 1, 4]
    assert counts(file(CLEAN.replace("1,0,0", '1,"0,0\n1,"0",0'))) == [3, 2, 1, 4]


def test_lines_inside_a_cell_are_no_rows(file):
    note = '"' + '1,1,1,""\n' * 30_000 + '","x\ny"'
    assert counts(file(f"smokes,daily,heavy,a,b\n1,0,0,{note}\n1,1,0,,\n")) == [2, 1, 0, 2]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("b,1,maybe,0", "'daily' is no known word"),
        ("b,2,0,0", "'smokes' is no known word"),
        ("b,1,0,1", "'heavy' without 'daily'"),
        ("b,1,0,0,1", "beyond the column 'heavy'"),
        (",1,0,0", "no person"),
        ("a,1,0,0", "over 2 rows"),
    ],
)
def test_strict_names_a_bad_row_and_silent_reading_does_not(row, words, file, caplog):
    path = file(f'id,smokes,daily,heavy\na,1,"0\n",0\n\na,1,0,0\n{row}\n')
    assert counts(path, person="id", max_records=2)[-1] in (2, 3)
    assert not caplog.text
    with pytest.raises(ValueError, match=f"line 6: .*{words}"):
        counts(path, person="id", max_records=2, strict=True, multiline=True)


@pytest.mark.parametrize(
    ("records", "person", "words"),
    [
        (FRAME.drop(columns="daily"), None, "no column 'daily'"),
        (FRAME, "who", "no column 'who'"),
        (pd.concat([FRAME, FRAME["daily"]], axis=1), None, "two columns"),
        (np.ones((4, 2)), None, "the 3 columns"),
        ({"smokes": [1], "daily": [1], "heavy": []}, None, "differ in length"),
        ({"smokes": 1, "daily": 1, "heavy": 1}, None, "list of cells"),
        (FRAME, [1, 2], "shorter"),
        (FRAME, range(9), "longer"),
        (None, None, "NoneType"),
        (FRAME["smokes"], None, "Series"),
        (io.StringIO(CLEAN), None, "StringIO"),
        (FRAME.groupby("smokes"), None, "DataFrameGroupBy.*`by`"),
        (SOURCES["polars"]().group_by("smokes"), None, "GroupBy"),
        (SOURCES["polars"]().lazy(), None, "LazyFrame"),
    ],
)
def test_a_wrong_layout_is_named_and_spends_nothing(records, person, words):
    mechanism = Mechanism(SURVEY, epsilon=1)
    with pytest.raises(ValueError, match=words):
        mechanism.release(records, person=person, strict=False)
    assert mechanism.spent == 0


def test_a_file_is_never_held_whole(file, monkeypatch):
    monkeypatch.setattr("offprints.poset_knorm._adapters.private_csv._PIECE", 6000)

    def peak(rows):
        path = file('smokes,daily,heavy\n1,"0,0\n' + "1,0,0\n" * rows)
        tracemalloc.start()
        try:
            assert counts(path)[0] == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # The first run imports modules.
    assert peak(200_000) < 1_000_000  # Its text alone takes 1.2 MB.


def test_a_gap_in_an_arrow_or_polars_column_changes_no_other_cell():
    wounds = Poset.from_taxonomy({"burn": None, "cut": None}, column="k")
    chunks = pa.chunked_array([pa.array(["burn", None, None, "cut"]).dictionary_encode()] * 2)
    table = pa.table({"k": chunks})
    for records in (table, table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table)):
        assert counts(records, wounds) == [2, 2, 8]
    codes = pl.DataFrame({"k": pl.Series([[2, 3], None], dtype=pl.Array(pl.Int64, 2))})
    assert counts(codes, Poset.from_taxonomy({1: [2, 3]}, column="k")) == [1, 1, 1, 2]


def test_a_float32_reaches_its_own_threshold():
    poset, values = Poset.from_thresholds({"x": [0.7, 0.9]}), np.float32([0.7, 0.9])
    for records in ({"x": values}, pa.table({"x": values}), [{"x": value} for value in values]):
        assert counts(records, poset) == [2, 1, 2]


def test_an_id_with_a_zero_fraction_is_the_same_person(file):
    assert counts(file("id,smokes,daily,heavy\n7,1,0,0\n7.0,1,0,0\n"), person="id")[-1] == 1


def test_no_row_is_taken_for_the_header_unless_its_line_is_given(file):
    path, mechanism = file(f"Survey\n\nid,habits\n{CLEAN}"), Mechanism(SURVEY, epsilon=1e9)
    with pytest.raises(ValueError, match=r"line 1.*header's line"):
        mechanism.release(path)
    assert mechanism.release(path, header_line=4).total == 4


def test_a_lone_column_may_have_decimal_commas(file):
    mechanism = Mechanism(Poset.from_thresholds({"x": [70.5]}), epsilon=1e9)
    assert mechanism.release(file("x\n70,5\n70,4\n"), decimal=",").counts == {"x>=70.5": 1}


def test_loading_names_a_key_that_no_row_has():
    with pytest.raises(ValueError, match="No row has a 'daily'"):
        counts([{"smokes": 1, "dayly": 1, "heavy": 0}], strict=None)


def test_an_id_of_several_fields_names_a_person():
    ids = pl.DataFrame({"site": [1, 1, 2], "id": [7, 7, 7]}).to_struct().to_list()
    first, again, other = map(as_person, ids)
    assert first == again != other and first is not None


def test_a_column_of_many_different_cells_is_counted_in_pieces(monkeypatch):
    monkeypatch.setattr("offprints.poset_knorm._method.sections._MOST_ANSWERS", 1)
    chosen = np.random.default_rng(0).random((5000, 12)) < 0.5
    cells = ["|".join(map(str, np.flatnonzero(row))) for row in chosen]
    poset = Poset.from_taxonomy(dict.fromkeys(range(12)), column="k")
    assert counts({"k": cells}, poset) == [*chosen.sum(axis=0), 5000]
    with pytest.raises(ValueError, match="row 5000: its 'k'"):
        counts({"k": [*cells, "x"]}, poset, strict=None)
