"""The bulk reader against its slow twin, the reader of rows."""

import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offprints.shared.errors import InputError
from offprints.shared.io.records import chunks, column_numbers, csv_rows, read_records
from offprints.shared.io.records.columns import read_columns


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except InputError as error:
        return str(error)


def by_rows(path):
    records = read_records(path, required=["a", "b"])
    numbers = [attempt(column_numbers, records, name) for name in "ab"]
    texts = ["" if (value := record.fields["a"]) is None else str(value) for record in records]
    return [record.where for record in records], repr(numbers), texts


def in_bulk(path):
    table = read_columns(path, required=["a", "b"])
    numbers = [attempt(lambda name: table.numbers(name).tolist(), name) for name in "ab"]
    indices, distinct = table.categories("a")
    texts = [distinct[index] for index in indices[:, 0]]
    return [table.where(row) for row in range(len(table))], repr(numbers), texts


def assert_same_reading(path, text, size):
    path.write_text(text, encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_CHARACTERS", size)
        assert attempt(in_bulk, path) == attempt(by_rows, path)


PLAIN = ["1", "2", "0.5", "-3e2", "1.250", "7"]
ODD = ["", " ", "0,5", "1,250", "NA", "true", " 4", "−1", "x", "Total", "a", "B", '"5"', '"p\nq"']
ODD += ['"', '6"', '"1"2', "1 000", "inf", "+2", ".5", "5.", "\xa0", "\ufeff"]
cells = st.one_of(*[st.sampled_from(PLAIN)] * 3, st.sampled_from(ODD))
rows = st.one_of(*[st.lists(cells, min_size=2, max_size=2)] * 4, st.lists(cells, max_size=3))
sizes = st.sampled_from([1, 12, 1000])


@settings(max_examples=600)
@given(
    st.lists(rows, max_size=9), st.sampled_from([",", ";", "\t", "|", ", "]), sizes, st.booleans()
)
def test_any_table_reads_as_it_does_by_rows(tmp_path_factory, rows, separator, size, ends):
    text = "Title\n" + "\n".join(map(separator.join, [["A", "b"], *rows])) + "\n" * ends
    assert_same_reading(tmp_path_factory.getbasetemp() / "a.csv", text, size)


values = st.sampled_from([0.5, 1.25, 2.0, 1.234] * 3 + ["0,5", "x", "2020-01-01", None, True, [1]])
lines = st.fixed_dictionaries({"a": values, "b": values}).map(json.dumps)
odd_lines = ["", '{"a": 1.5}', '{"a": 1.5, "a": 2.5, "b": 1}', '{"a": 1.5,', '{"A": 1.5, "b": 1}']


@settings(max_examples=300)
@given(st.lists(st.one_of(lines, lines, lines, st.sampled_from(odd_lines)), max_size=6), sizes)
def test_any_json_lines_read_as_they_do_by_rows(tmp_path_factory, lines, size):
    path = tmp_path_factory.getbasetemp() / "a.jsonl"
    assert_same_reading(path, "".join(f"{line}\n" for line in lines), 4 * size)


@pytest.mark.parametrize("b", [[1, 2], [0.5, None], ["0,5", "2"], [True, False]])
def test_parquet_reads_as_it_does_by_rows(b, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"A ": [3, 4], "b": b}), tmp_path / "a.parquet")
    assert in_bulk(tmp_path / "a.parquet") == by_rows(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("a.csv", "id,a,b\n", "r{0},{0}.5,1\n"),
        ("a.csv", "Scores\nid;a;b\n", '"r\n{0}";{0},5;1\n'),
        ("a.jsonl", "", '{{"id": "r", "a": {0}.5, "b": 1}}\n'),
    ],
)
def test_a_regular_file_is_not_read_by_rows(name, header, line, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows.CsvTable, "rows", None)
    monkeypatch.setattr(chunks, "to_record", None)
    (tmp_path / name).write_text(header + "".join(map(line.format, range(500))))
    table = read_columns(tmp_path / name, required=["a"], keep=["a"])
    assert table.names == ["a"]
    assert np.array_equal(table.numbers("a"), np.arange(500) + 0.5)


def test_totals_are_checked_against_the_chunks_read_in_bulk(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 50)
    rows = "".join(f"r{number};{number},5\n" for number in range(100))
    (tmp_path / "a.csv").write_text(f"id;a\n{rows}Total;5000,0\n")
    assert len(read_columns(tmp_path / "a.csv", required=["a"])) == 100


def test_two_columns_share_their_categories_and_cells_are_as_written(tmp_path):
    (tmp_path / "a.csv").write_text("source,target,weight\nann,bo,1.50\nbo,cy\n")
    table = read_columns(tmp_path / "a.csv", required=["source"])
    indices, names = table.categories("source", "target")
    assert np.array(names)[indices].tolist() == [["ann", "bo"], ["bo", "cy"]]
    assert len(names) == 3
    assert [table.value("weight", row) for row in (0, 1)] == ["1.50", None]
    assert math.isnan(table.numbers("weight")[1])
