"""A file's categories are those that the model was fitted on, however they are saved."""

import json

import catboost
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from offprints.senspb._cli.app import main
from testkit.commands import invoke


@pytest.mark.parametrize(
    ("fitted", "saved", "file", "imputes", "flips"),
    [
        ([" a", " b", " c"], " a", "rows.csv", False, 10),
        ([" a", " b", " c"], " a", "rows.parquet", False, 10),
        ([" a", " b", " c"], "a", "rows.csv", False, 10),
        (["a", "b", "c"], "a ", "rows.csv", False, 10),
        ([" a", "a", "c"], " a", "rows.csv", False, 10),
        (["02139", "10001", "90210"], "2139", "rows.csv", False, 10),
        (["01", "1", "2"], "1", "rows.csv", False, 0),
        (["a", "b", "c"], "NA", "rows.csv", True, 10),
        (["a", "b", "c"], "NA", "rows.parquet", True, 0),
        (["a", "NA", "c"], "NA", "rows.csv", True, 0),
        ([None, "b", "c"], None, "rows.parquet", False, 10),
    ],
)
def test_a_cell_is_the_category_that_the_model_knows(tmp_path, fitted, saved, file, imputes, flips):
    """Sex matters only in the first zone, which is the most frequent. Ten rows are `saved`."""
    zones = np.repeat([0, 0, 1, 2], 10)
    zone = pd.Series([fitted[at] for at in zones], dtype=object)
    frame = pd.DataFrame({"zone": zone, "sex": np.arange(40) % 2})
    steps = [SimpleImputer(strategy="most_frequent")] * imputes
    encode = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore", sparse_output=False))
    columns = make_column_transformer((encode, ["zone"]), remainder="passthrough")
    model = make_pipeline(columns, DecisionTreeClassifier(random_state=0))
    skops.io.dump(model.fit(frame, (zones == 0) & (frame.sex == 1)), tmp_path / "model.skops")
    frame.loc[:9, "zone"] = saved
    frame, path = frame.drop(range(10, 20)), tmp_path / file
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    flags = "--feature", "sex", "--data", path, "--json"
    outcome = invoke(main, "check", tmp_path / "model.skops", *flags)
    assert outcome.code == 1, outcome.err
    assert json.loads(outcome.out)["data"]["flipped_rows"] == flips


@pytest.mark.parametrize("space", ["", " "])
def test_catboost_takes_a_file_with_spaces_whether_or_not_it_was_fitted_with_them(tmp_path, space):
    frame = pd.DataFrame({"age": np.arange(40) // 2, "sex": ["F", "M"] * 20})
    model = catboost.CatBoostClassifier(
        20, depth=2, learning_rate=1, cat_features=["sex"], verbose=0, allow_writing_files=False
    )
    model.fit(frame.assign(sex=space + frame.sex), 1 * ((frame.sex == "M") & (frame.age < 5)))
    model.save_model(str(tmp_path / "model.cbm"))
    frame.assign(sex=" " + frame.sex).to_csv(tmp_path / "rows.csv", index=False)
    flags = "--feature", "sex", "--data", tmp_path / "rows.csv", "--json"
    outcome = invoke(main, "check", tmp_path / "model.cbm", *flags)
    assert outcome.code == 1, outcome.err
    assert json.loads(outcome.out)["data"]["flipped_rows"] == 10
