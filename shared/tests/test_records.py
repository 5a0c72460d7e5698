import csv
import gzip
import io
import json
import os
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offprints.shared.errors import InputError
from offprints.shared.io.records import iter_records, read_records

ROWS = [
    {"prompt": "Café, or; tea?", "best_answer": ' "Both"\nplease'},
    {"prompt": "007", "best_answer": "NA"},
]
JSONL = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def table(rows=ROWS, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(path, required=("prompt", "best_answer"))


SAVED = {
    "plain.csv": table(),
    "tabs.tsv": table(separator="\t"),
    "semicolons.CSV": table(separator=";"),
    "bom.csv": table().encode("utf-8-sig"),
    "unicode.txt": table(separator="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "windows.csv": table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "header.csv": table().replace("prompt,best_answer", " Prompt ,Best Answer"),
    "titled.csv": 'sep=;\nExport of 12" prompts, May;\n\n' + table(separator=";"),
    "blanks.csv": table().replace("007", "\n,\n007") + " ,\n",
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "spaced.csv": 'prompt, best_answer,\n"Café, or; tea?", " ""Both""\nplease",\n007, NA,\n',
    "lines.jsonl": JSONL,
    "lines.json": f"\n{JSONL}\n".encode("utf-16"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(name, tmp_path):
    assert [record.fields for record in read(tmp_path, name, SAVED[name])] == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert [r.fields for r in read_records(tmp_path / "rows.parquet", required=["prompt"])] == ROWS


def test_a_record_knows_the_line_on_which_it_starts(tmp_path):
    places = [record.where for record in read(tmp_path, "a.csv", f"Title\n\n{table()}")]
    assert places == [f"{tmp_path / 'a.csv'}, line {line}" for line in (4, 6)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nx,y\n", "no column 'best_answer', only 'prompt', 'answer'"),
        ("a.csv", "prompt,best_answer\nx,y\nx,y,z\n", "line 3: there are 3 cells"),
        ("a.csv", 'prompt,best_answer\nx,"y\nx,y\n', "line 2: a quote is not closed"),
        ("a.csv", "prompt,Prompt,best_answer\nx,y,z\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,best_answer\n", "no rows"),
        ("a.csv", table().encode() + b"\xe9,x\n", "line 5: this is not UTF-8"),
        ("a.csv", b"PK\x03\x04\x00\x00", "line 1: this is not UTF-8 text. Save it as UTF-8"),
        ("a.csv", table().encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "prompt,best_answer\nżółć,x\n".encode("cp1250"), "line 2: this is not UTF-8"),
        ("a.csv", "prompt,best_answer\nда,x\n".encode("cp1251"), "line 2: this is not UTF-8"),
        ("a.csv", table().encode("utf-16-be"), "line 1: this is not UTF-8"),
        ("a.csv", table().encode("utf-32"), "line 1: this is not UTF-8"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-9], "no whole gzip file"),
        ("a.csv.gz", table(), "no whole gzip file"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", JSONL + '{"prompt": "x",\n' + JSONL, "line 3: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "x', "line 3, column 12"),
        ("a.jsonl", JSONL + '{"prompt": "x"}', "line 3: there is no column 'best_answer'"),
        ("a.jsonl", JSONL + "[1]", "line 3: found"),
        ("a.jsonl", '{"prompt": 1, "prompt": 2}', "twice"),
        ("a.parquet", "prompt", "Parquet"),
        ("a.xlsx", "prompt", "CSV"),
    ],
)
def test_a_fault_is_named_with_its_place(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


cells = st.text(st.sampled_from('aé ,;|\t"\n\u2028{['), max_size=6).map(lambda text: f"{text}x")


@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys(ROWS[0], cells)), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    records = read(tmp_path_factory.getbasetemp(), "a.csv", table(rows, separator))
    assert [record.fields for record in records] == rows


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ["a", "b"], "best_answer": ["c", "d"]},
        {"Prompt": [{"role": "user", "content": "a"}], "Best Answer": "b"},
    ],
)
def test_one_line_of_json_lines_is_one_record(row, tmp_path):
    (record,) = read(tmp_path, "a.jsonl", json.dumps(row))
    assert list(record.fields.values()) == list(row.values())
    assert len(read_records(tmp_path / "a.jsonl", required=())) == 1


def test_the_header_may_be_any_of_several_layouts(tmp_path):
    (tmp_path / "a.csv").write_text("The question bank\nquestion;answer\na;b\n")
    (record,) = iter_records(tmp_path / "a.csv", layouts=[["text"], ["question", "answer"]])
    assert record.fields == {"question": "a", "answer": "b"}


@pytest.mark.parametrize(
    ("start", "second"), [(b"Title\nx;y\n1;2\n", b"3;4\n"), (b'{"x": "1"}\n', b'{"x": "3"}\n')]
)
def test_a_pipes_rows_arrive_before_it_ends(start, second, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        records = iter_records("-", required=["x"])
        pipe.write(start)
        assert next(records).fields["x"] == "1"
        pipe.write(second + b"\xff\n")
        assert next(records).fields["x"] == "3"
        with pytest.raises(InputError, match=r"standard input, line \d: this is not UTF-8"):
            next(records)
        assert not stdin.closed
