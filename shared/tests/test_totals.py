import pytest

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_records
from offprints.shared.io.records.columns import read_columns

ROWS = "a,0.25,1\nb,0.5,0\nc,0.125,1\n"


@pytest.fixture(params=["rows", "columns"])
def first_cells(request, tmp_path):
    def read(text):
        (path := tmp_path / "a.csv").write_text(text, encoding="utf-8")
        if request.param == "rows":
            return "".join(record.fields["id"] for record in read_records(path, required=["id"]))
        table = read_columns(path, required=["id"])
        return "".join(table.value("id", row) for row in range(len(table)))

    return read


@pytest.mark.parametrize(
    "summary",
    [
        "Total,0.875,2",
        "TOTAL:,0.88,",
        "Grand Total,,2",
        'Gesamt,"0,875",2',
        "Average,0.292,0.67",
        "Mean score,0.292,",
        "Average,0.29,#DIV/0!\nStd dev,0.19,0.58\nMin,0.125,0\nMax,0.5,1",
        "Total,3 items,2",
        "Total,0.875,2\nMean,0.29,0.67",
    ],
)
def test_a_row_that_adds_up_is_skipped(summary, first_cells, caplog):
    assert first_cells(f"id,x,y\n{ROWS}{summary}\n") == "abc"
    assert "line 5: this row sums others up, and is skipped" in caplog.text


def test_subtotals_count_from_the_last_one(first_cells):
    text = f"id,x,y\n{ROWS}Subtotal,0.875,2\n{ROWS}Subtotal,0.875,2\nTotal,1.75,4\n"
    assert first_cells(text) == "abcabc"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (f"{ROWS}Total,0.7,2\n", "line 5: the row 'Total'"),
        (f"{ROWS}Total,87%,\nSource: a survey,,\n", "line 5: the row 'Total'"),
        (f"Total,0.875,2\n{ROWS}", "line 2: this first row is the sum"),
        (f"{ROWS}{ROWS},1.75,4\n", "line 8: this last row is the sum"),
        (f"{ROWS}{ROWS},0.292,0.67\n", "line 8: this last row is the mean"),
        (f"{ROWS}Median,0.25,1\n", "line 5: the row 'Median'"),
        ("a,1,1\nb,1,1\nmean,1,1\n", "line 4: the row 'mean'"),
    ],
)
def test_a_row_that_may_be_totals_is_refused_by_name(rows, message, first_cells):
    with pytest.raises(InputError, match=message):
        first_cells(f"id,x,y\n{rows}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id\nkind\nmean\naverage\ntotal\n", "kindmeanaveragetotal"),
        ("id,x\na,1\nb,2\ntotal,what is 1 + 2?\n", "abtotal"),
        ("id,x\na,0.1\nb,0.2\nmean,0.9\nc,0.4\n", "abmeanc"),
        ("id,x\na,1\nb,3\naverage,2\nc,2\naverage,2\n", "abaveragecaverage"),
        ("id,x\na,0.9\nb,0.7\nsum,0.8\nc,0.2\n", "absumc"),
        ("id,x\nmean,0.9\nmedian,0.7\nsubtotal,0.1\nMax,0.5\nc,1\n", "meanmediansubtotalMaxc"),
        ("id,x\nAnn,1\nBo,2\nMax,2\n", "AnnBoMax"),
        ("id,x\n0,1\n1,0\n0,0\n0,0\n0,0\n1,1\n", "010001"),
    ],
)
def test_records_that_only_resemble_totals_are_kept(text, expected, first_cells):
    assert first_cells(text) == expected
