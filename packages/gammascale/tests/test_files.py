"""Tables and arrays as people save them, and damaged files."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy import stats

from offprints.gammascale import Recipe, sweep
from offprints.gammascale._cli.inputs import read_arrays, read_table
from offprints.gammascale._cli.load import mlp
from offprints.shared.errors import InputError
from testkit.fuzz import assert_reads_or_refuses

ROWS = [(1.5 * n, n % 3, ("cat", "dog")[n % 2]) for n in range(8)]
TABLE = "width,age,label\n" + "".join(f"{a},{b},{c}\n" for a, b, c in ROWS)
WIDTH, AGE = stats.zscore([row[:2] for row in ROWS]).T


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text=None, label="label", ignore=(), encoding="utf-8", **options):
    if text is not None:
        Path("pets.csv").write_bytes(text.encode(encoding))
    options = {"regression": False, "in_order": False} | options
    return read_table(Path("pets.csv"), label, ignore, **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n"), "utf-16"),
        (TABLE.replace(",", ";").replace(".", ","), "utf-8-sig"),
        (
            "Pets, 2024\n\n" + TABLE.replace("width,age,label", "Width , AGE,Label") + ",,\n",
            "utf-8",
        ),
        (TABLE.replace("cat", " Cat", 1), "utf-8"),
        (TABLE.replace("cat", "9").replace("dog", "10").replace(",10\n", ",10.0\n", 1), "utf-8"),
    ],
)
def test_features_are_standardised_and_classes_numbered(text, encoding):
    inputs, classes = read(text, encoding=encoding)
    np.testing.assert_allclose(inputs.T, [AGE, WIDTH], atol=1e-6)
    assert classes.tolist() == [0, 1] * 4


def test_a_users_model_gets_the_columns_in_the_files_order():
    np.testing.assert_allclose(read(TABLE, in_order=True)[0].T, [WIDTH, AGE], atol=1e-6)


def test_a_quantity_is_standardised_too():
    inputs, targets = read(TABLE, "Width", ["Label"], regression=True)
    np.testing.assert_allclose([*inputs.T, targets], [AGE, WIDTH], atol=1e-6)


def test_constant_and_huge_columns_stay_finite():
    inputs, _ = read("a,b,c,label\n" + "0,7,1e308,x\n0,7,-1e308,y\n" * 4)
    assert inputs.tolist() == [[0, 0, 1], [0, 0, -1]] * 4


def test_a_row_of_totals_is_no_example():
    rows = "".join(f"{kind},{width},{age}\n" for width, age, kind in ROWS)
    inputs, classes = read(f"label,width,age\n{rows}Total,42,7\n")
    np.testing.assert_allclose(inputs.T, [AGE, WIDTH], atol=1e-6)
    assert classes.tolist() == [0, 1] * 4


def test_another_encoding_is_refused():
    with pytest.raises(InputError, match=r"line 2.*Save it as UTF-8"):
        read(TABLE.replace("cat", "chèvre"), encoding="cp1252")


@pytest.mark.parametrize("kinds", [("cat", "dog"), (9, 10), (9.0, 10.0), (False, True)])
def test_parquet_classes_of_any_type(kinds):
    def read_labels(labels):
        parquet.write_table(pa.table({"width": WIDTH, "label": labels}), "pets.parquet")
        return read_table(Path("pets.parquet"), "label", (), regression=False, in_order=False)[1]

    labels = list(kinds * 4)
    assert read_labels(labels).tolist() == ([1, 0] if kinds[0] is False else [0, 1]) * 4
    labels[2] = None
    with pytest.raises(InputError, match="row 3: label is empty"):
        read_labels(labels)


def test_a_class_of_one_row_gets_a_warning(caplog):
    read(TABLE + TABLE.partition("\n")[2] + "9,9,Total\n")
    assert "line 18: this is the only row of the class 'total'" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (TABLE, {"label": "kind"}, "kind"),
        (TABLE, {"ignore": ["id"]}, "no such column"),
        (TABLE, {"ignore": ["age", "width"]}, "no column of features"),
        (TABLE, {"label": "age"}, "line 2: label is 'cat'.*--ignore label"),
        (TABLE, {"label": "width", "ignore": ["label"]}, "line 3: width is 1.5.*--regression"),
        (TABLE, {"label": "age", "ignore": ["label"]}, "3 classes in 8 rows"),
        (TABLE.replace("4.5", ""), {}, "line 5: width is empty"),
        (TABLE.replace("4.5", "inf"), {}, "line 5: width is empty or not finite"),
        (TABLE.replace("dog", "NA", 1), {}, "line 3: label is empty"),
        ("width,age,label\n", {}, "pets.csv"),
    ],
)
def test_bad_tables_are_refused(text, options, words):
    with pytest.raises(InputError, match=words):
        read(text, **options)


def test_arrays_are_read_as_they_are():
    inputs, targets = np.arange(24.0).reshape(2, 3, 4), np.array([5, 2], dtype=np.uint8)
    np.savez_compressed("good.npz", y=targets, x=inputs, other=[1])
    for found, saved in zip(read_arrays(Path("good.npz")), (inputs, targets), strict=True):
        np.testing.assert_array_equal(found, saved, strict=True)


def test_bad_arrays_are_refused():
    np.savez("names.npz", X=[1], y=[1])
    np.savez("pickle.npz", x=np.array([{}]), y=[1])
    Path("text.npz").write_text(TABLE)
    with pytest.raises(InputError, match=r"\['X', 'y'\]. Name the inputs x"):
        read_arrays(Path("names.npz"))
    for name in ("pickle.npz", "text.npz"):
        with pytest.raises(InputError, match=f"{name}: this is no readable"):
            read_arrays(Path(name))


@pytest.mark.parametrize("options", [{}, {"label": "age", "ignore": ["label"], "regression": True}])
def test_a_damaged_table_is_read_or_refused(options):
    read(TABLE)
    assert_reads_or_refuses(partial(read, **options), "pets.csv", 300)


def test_a_damaged_cache_is_read_or_refused(blobs):
    grid = {"gammas": [1], "learning_rates": [1e-3, 1, 1e30], "seeds": [0], "resolution": None}
    model = partial(mlp, 8, 4, depth=2, width=4)
    run = partial(sweep, model, blobs, recipe=Recipe(steps=3), cache="cache", **grid)
    run()
    assert_reads_or_refuses(run, *Path("cache").iterdir(), 100)
