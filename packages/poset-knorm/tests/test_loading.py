"""Real exports give the right counts, or stop before any ε is spent."""

import gzip
import pickle
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from offprints.poset_knorm import Mechanism, Poset

pytestmark = pytest.mark.filterwarnings("error")

PAIR = Poset(["smokes", "daily"], [("daily", "smokes")])
PETS = Poset.from_taxonomy({"pet": ["cat", "dog"]}, column="q")
AGES = Poset.from_thresholds({"age": [35]})


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def counts(poset, records, **options):
    if isinstance(records, str) and "\n" in records:
        Path("rows.csv").write_text(records, "utf-8")
        records = "rows.csv"
    release = Mechanism(poset, epsilon=1e9).release(records, **options)
    return [*release.counts.values(), release.total]


# The poset, the file, and what the message says.
REFUSED = {
    "word": (PAIR, "smokes,daily\n1,0\nSECRET,0\n", "line 3: its 'smokes'.*`yes` and `no`"),
    "code": (PAIR, "smokes,daily\n\n\n1,7777\n", "line 4: its 'daily'.*`yes` and `no`"),
    "category": (PETS, 'q\n"cat,SECRET"\n', "line 2: its 'q'.*`separator`"),
    "number": (AGES, "age\n40\nSECRET\n", "line 3: its 'age' is not a number.*strict=False"),
    "short row": (PAIR, "n,smokes,daily\nSECRET,1\n", "line 2: .*column 'daily'.*strict=False"),
    "long row": (PAIR, "smokes,daily\nSECRET,1,1\n", "line 2: .*column 'daily'.*`row_names`"),
    "row names before a gap": (AGES, "age,note\n7777,40,\n", "line 2: .*`row_names`"),
    "footnote": (PAIR, "smokes,daily\n1,1\nSource: SECRET\n", "line 3: it ends before"),
    "totals": (PAIR, "n,smokes,daily\na,1,1\nTotal,7777,1\n", "line 3: it looks like totals"),
    "totals of numbers": (AGES, "n,age\na,40\nSum,7777\n", "line 3: it looks like totals"),
    "line break": (PAIR, 'smokes,daily,n\n1,1,"SECRET\n1,1,5"\n', "line 2: .*'n'.*`multiline`"),
    "open quote": (PAIR, 'smokes,note,daily\n1,"SECRET,1\n1,x,1\n', "line 2: a quote in .*'note'"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_stops_the_run_and_is_not_quoted(name, monkeypatch, caplog):
    poset, text, words = REFUSED[name]
    Path("rows.csv").write_text(text)
    mechanism = Mechanism(poset, epsilon=1)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=words) as caught:
        patch.delattr("secrets.SystemRandom")  # No noise can be drawn.
        mechanism.release("rows.csv")
    assert not {"SECRET", "7777"} & set(str(caught.value).replace(",", " ").split())
    assert mechanism.spent == 0
    mechanism.release("rows.csv", strict=False)
    assert mechanism.spent == 1 and not caplog.text


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([[1, 0], [1]], "row 1: it is a list"),
        (["rows.csv"], "row 0: it is a str"),
        ([{"smokes", "dayly"}], "row 0: its set"),
        ([pd.DataFrame({"smokes": [1], "daily": [x]}) for x in (0, 2)], "row 1: its 'daily'"),
        ({"smokes": [1, 1], "daily": np.array([np.nan, 0.5])}, "row 1: its 'daily'"),
    ],
)
def test_so_it_does_in_memory(records, words):
    with pytest.raises(ValueError, match=words):
        counts(PAIR, records)


def test_a_frames_last_row_of_totals_is_refused():
    frame = pd.DataFrame({"name": ["a", "b", "Total"], "age": [30, 40, 70]})
    for records in (frame, frame.set_index("name"), pl.from_pandas(frame)):
        with pytest.raises(ValueError, match="row 2: it looks like totals"):
            counts(AGES, records)
    assert counts(AGES, frame[:2]) == [1, 2]
    rated = Poset.join(Poset.from_taxonomy({"average": None}, column="q"), AGES)
    assert counts(rated, pd.DataFrame({"q": ["average"], "age": [40]})) == [1, 1, 1]


def test_a_stray_quote_never_costs_the_rows_below_it():
    others = "1,fine\n" * 1000 + "1,I am 5'11\"\n"
    assert counts(Poset(["smokes"]), f"smokes,comment\n{others}") == [1001, 1001]
    with pytest.raises(ValueError, match=r"line 2: .*'comment' has a line break"):
        counts(Poset(["smokes"]), f'smokes,comment\n1,"so so\n{others}')


def test_each_option_makes_its_export_count():
    redcap = "smokes,daily\nChecked,Unchecked\nchecked,Checked\nUnchecked,\n"
    assert counts(PAIR.with_words(yes=["Checked"], no=["Unchecked"]), redcap) == [2, 1, 3]
    excel = "smokes;daily\nWAHR;FALSCH\nWAHR;WAHR\nFALSCH;FALSCH\n"
    assert counts(PAIR.with_words(yes=["wahr"], no=["falsch"]), excel) == [2, 1, 3]
    qualtrics = Poset.from_taxonomy({"pet": ["cat", "dog"]}, column="q", separator=",")
    assert counts(qualtrics, 'id,q\n1,"cat,dog"\n2,dog\n3,\n') == [2, 1, 2, 3]
    r_table = '"smokes" "daily"\n"1" TRUE FALSE\n"2" TRUE TRUE\n"3" FALSE NA\n'
    for text in (r_table, r_table.replace(" ", "\t"), r_table.replace(" ", ",")):
        assert counts(PAIR, text, row_names=True) == [2, 1, 3]
    notes = 'smokes,daily,note\n1,0,"a\n1,1,b"\n1,1,\n0,0,\n'
    assert counts(PAIR, notes, multiline=True) == [2, 1, 3]


def test_declared_codes_replace_the_usual_ones():
    coded = PAIR.with_words(yes=[2], no=[1, 9], columns=["smokes"])
    frame = pd.DataFrame({"smokes": [2, 1, 1, 9, None], "daily": [1, 0, 0, 0, 0]})
    for records in (frame, frame.convert_dtypes(), frame.to_csv(), frame.to_dict("records")):
        assert counts(coded, records) == [1, 1, 5]
    for poset, cell in ((coded, 0), (PAIR.with_words(yes=[2]), 1), (PAIR, 2)):
        with pytest.raises(ValueError, match="no known word"):
            counts(poset, [[cell, 0]])


def test_the_poset_file_names_words_and_separators():
    Path("poset.toml").write_text(
        """
        yes = ["Checked"]
        no = ["Unchecked"]
        skip_logic = { daily = "smokes" }
        taxonomy.q = { pet = ["cat", "dog"] }
        columns.q = { separator = ";" }
        columns.daily = { yes = ["often"] }
        """
    )
    text = "smokes,daily,q\nChecked,often,cat;dog\nChecked,Unchecked,\n"
    assert counts(Poset.load("poset.toml"), text) == [2, 1, 1, 1, 1, 2]


def test_parquet_and_gzip():
    table = pa.table(
        {"Daily": [True, None, False], "other": [[1], [], None], "smokes": list("yyn")}
    )
    pyarrow.parquet.write_table(table, "rows.parquet", row_group_size=2)
    Path("rows.TSV.gz").write_bytes(
        gzip.compress("smokes\tdaily\n1\t1\n1\t\n0\t0".encode("utf-16"))
    )
    assert counts(PAIR, "rows.parquet") == counts(PAIR, "rows.TSV.gz") == [2, 1, 3]
    for name, words in (("rows.parquet", "no whole Parquet"), ("rows.TSV.gz", "no whole gzip")):
        Path(name).write_bytes(Path(name).read_bytes()[:-9])
        with pytest.raises(ValueError, match=words):
            counts(PAIR, name)


@pytest.mark.parametrize("option", ["row_names", "multiline"])
def test_an_option_for_text_is_refused_elsewhere(option):
    with pytest.raises(ValueError, match=f"{option} is for a CSV"):
        counts(PAIR, [[1, 1]], **{option: True})


def test_a_date_that_python_cannot_hold_costs_only_its_cell():
    days = Poset.from_taxonomy({date(1970, 1, 2): None}, column="day")
    table = pa.table({"day": pa.array([1, 2**31 - 1, 1], pa.int32()).cast(pa.date32())})
    assert counts(days, table, strict=False) == [2, 3]


def test_loaded_records_are_released_as_often_as_wanted_and_show_nothing():
    first, second = (Mechanism(PAIR, epsilon=epsilon) for epsilon in (1, 1e9))
    loaded = first.load([[1, 0]] * 7777)
    assert first.spent == 0 and repr(loaded) == "LoadedRecords()"
    assert second.release(loaded).counts == {"smokes": 7777, "daily": 0}
    with pytest.raises(ValueError, match="Give `person` to load"):
        first.release(loaded, person="id")


def test_records_that_were_bounded_otherwise_are_refused():
    loaded = Mechanism(PAIR, epsilon=1, max_records=2).load([[1, 0]] * 2, person=[1, 1])
    for mechanism in (Mechanism(PAIR, epsilon=1), Mechanism(AGES, epsilon=1, max_records=2)):
        with pytest.raises(ValueError, match="loaded with another"):
            mechanism.release(loaded)
        assert mechanism.spent == 0


def test_a_pickled_release_holds_no_cell():
    rows = {"q": ["cat|SECRET"], "id": ["SECRET"]}
    release = Mechanism(PETS, epsilon=1).release(rows, person="id", strict=False)
    assert b"secret" not in pickle.dumps(release).lower()
    assert pickle.loads(pickle.dumps(release)).intervals() == release.intervals()


def test_a_record_that_is_spelt_like_the_header_counts():
    assert counts(Poset.from_taxonomy({"pet": ["cat"]}, column="pet"), "pet\npet\ncat\n") == [
        2,
        1,
        2,
    ]
    assert counts(Poset([0, 1]), "0,1\n0,1\n1,1\n") == [1, 2, 2]
    assert counts(AGES, "age\n40\nage\n30\n") == [1, 2]


@pytest.mark.parametrize(
    ("separator", "cells", "count"),
    [
        (";", ["1.234", "20"], None),
        (";", ["1.234", "20,5"], None),
        ("\t", ["1,234", "1,000.5"], None),
        (",", ['"1,234"', '"20,5"'], None),
        (";", ["1,234", "40,5"], 1),
        ("\t", ["1.234", "0.125"], 0),
        (",", ["1.234", '"1,234"'], 1),
    ],
)
def test_a_mark_that_the_other_numbers_leave_in_doubt_is_refused(separator, cells, count):
    text = "".join(f"{cell}{separator}n\n" for cell in ["age", *cells])
    if count is None:
        with pytest.raises(ValueError, match=r"'age' has numbers.*`decimal`"):
            counts(AGES, text)
        assert counts(AGES, text, decimal="," if "." in cells[0] else ".")[0] >= 1
    else:
        assert counts(AGES, text) == [count, 2]


def test_qualtrics_three_rows_of_titles_are_the_header():
    header = 'smokes,daily\n"Do you smoke,\nat all?",Daily?\n"{""ImportId"":""QID1""}",QID2\n'
    assert counts(PAIR, f"{header}Yes,No\nYes,Yes\nNo,\n", header_rows=3) == [2, 1, 3]
    with pytest.raises(ValueError, match="line 6: its 'smokes'"):
        counts(PAIR, f"{header}Yes,No\nPerhaps,No\n", header_rows=3)
    with pytest.raises(ValueError, match="header_rows is for a CSV"):
        counts(PAIR, {"smokes": [1], "daily": [0]}, header_rows=3)


def test_a_folder_and_an_empty_file_are_named_as_such():
    with pytest.raises(ValueError, match="is a folder"):
        counts(PAIR, Path())
    with pytest.raises(ValueError, match="no header"):
        counts(PAIR, "\n")
