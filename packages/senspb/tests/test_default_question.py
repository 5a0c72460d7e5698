"""With default settings, the domain is the one that the user means."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from offprints.senspb import Domain, audit, check, load
from offprints.senspb._cli.app import main
from testkit.commands import invoke

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def raw():
    generator = np.random.default_rng(0)
    options = {"age": range(18, 80), "sex": ["F", "M"], "race": ["A", "B", "None", "Z"]}
    return pd.DataFrame({name: generator.choice(each, 600) for name, each in options.items()})


def test_a_small_change_of_probability_counts(kit, tmp_path):
    path = kit.stumps(tmp_path / "m.json", [(0, 1, -0.1, 0.1), (1, 9, 0, 3), (1, -9, -3, 0)])
    assert check(path, [0]).verdict == "sensitive"
    wide = check(path, [0], gap=0.15, rows=[[0, 0], [1, 0], [1, 10]])
    assert (wide.verdict, wide.flipped) == ("insensitive", (0, 1))


@pytest.mark.parametrize("kind", ["xgb", "lgb", "forest", "histogram"])
def test_nan_is_allowed_where_the_rows_or_the_training_had_it(kind, kit):
    rows, labels = kit.data(1, width=3)
    clean = kit.fit(kind).fit(rows, labels)
    assert "no NaN" in check(clean, [0]).domain
    rows[(labels == 1) & (rows[:, 0] > 1), 1] = np.nan
    assert "or NaN in" in check(clean, [0], rows=rows).domain
    assert check(clean, [0], rows=rows).counted_rows == len(rows)
    assert check(clean, [0], rows=rows, allow_missing=False).outside_rows == np.isnan(rows).sum()
    assert 1 in load(kit.fit(kind).fit(rows, labels))._forest.seen_nan


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize("has_names", [False, True])
def test_dummies_are_one_feature(raw, has_names, drop_first, kit):
    frame = pd.get_dummies(raw, drop_first=drop_first, dtype=float)
    rows, races = frame if has_names else frame.to_numpy(), list(range(-4 + drop_first, 0))
    model = kit.fit("lgb").fit(rows, (raw.sex == "M") & (raw.race != "B"))
    result = check(model, [frame.columns.get_loc("sex_M")], rows=rows)
    assert result.flipped_rows == (raw.race != "B").sum() and len(result.features) == 2 - drop_first
    result = check(model, [frame.columns.get_loc("race_Z")], rows=rows)
    assert result.flipped_rows == (raw.sex == "M").sum() and len(result.features) == len(races)
    assert result.pair[:, races].sum(axis=1).max() == 1


def test_flags_that_merely_never_met_are_no_group(kit):
    rows = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 2)), columns=["a_x", "a_y"])
    model = kit.fit("xgb").fit(rows, rows.all(axis=1))
    few = pd.DataFrame([[0, 0], [0, 1], [1, 0]], columns=rows.columns)
    assert check(model, ["a_x"], rows=few).flipped == (1,)


def test_without_rows_an_unused_dummy_is_no_pass(raw, kit):
    frame = pd.get_dummies(raw, dtype=float)
    model = kit.fit("xgb").fit(frame, (raw.sex == "M") & (raw.age < 50))
    found = audit(model)
    assert {found[name].verdict for name in ("sex_F", "sex_M")} == {"sensitive", "unknown"}
    frame.loc[0, ["sex_F", "sex_M"]] = np.nan  # Now the rows do not show the group either.
    assert "insensitive" not in {
        check(model, [name], rows=frame).verdict for name in ("sex_F", "sex_M")
    }
    assert "may be one one-hot group" in repr(found) and found["race_A"].verdict == "insensitive"


def test_xgboost_is_asked_about_zeros_only_if_they_matter():
    generator = np.random.default_rng(0)
    rows = np.column_stack([generator.integers(2, size=(400, 2)), generator.normal(size=400)])
    labels = (rows[:, 0] == 1) & (rows[:, 2] > -1)
    model = xgboost.XGBClassifier(n_estimators=9, n_jobs=1).fit(sparse.csr_matrix(rows), labels)
    flags = Domain(bounds={0: (0, 1)}, integers=[0])
    assert "--missing 0" in check(model, [0], domain=flags, rows=rows).doubt
    assert (
        check(load(model), [0], rows=sparse.csr_array(rows)).flipped_rows == (rows[:, 2] > -1).sum()
    )
    assert check(load(model, missing=0), [1], domain=flags).verdict == "insensitive"
    assert check(model, [1]).verdict == "insensitive"


def test_bounds_and_rows_speak_in_labels(raw, kit):
    frame = raw.assign(age=raw.age // 20 * 10).astype("category")
    model = kit.fit("xgb").set_params(enable_categorical=True)
    model.fit(frame, (frame.age == 20) & (frame.race == "None"))

    def verdict(**bounds):
        return check(model, ["age"], domain=Domain(bounds=bounds)).verdict

    assert [verdict(age=(10, 20)), verdict(race=["None"])] == ["sensitive"] * 2
    assert "sensitive" not in (verdict(age=(0, 10)), verdict(race=["A", "B"]))
    assert check(model, ["age"], rows=frame).flipped_rows == (frame.race == "None").sum()
    for bounds, message in (((0, 1), "are texts"), (["C"], "no category 'C'")):
        with pytest.raises(ValueError, match=message):
            verdict(race=bounds)


def test_names_come_back_as_they_were_given(raw):
    rows = pd.DataFrame({"age in years": raw.age})
    model = lightgbm.LGBMClassifier(n_estimators=9, n_jobs=1, verbose=-1)
    model.fit(rows, np.array(["Low", "Mid", "Top"])[raw.age // 30])
    result = check(load(model), ["age in years"], rows=rows)
    assert result.features == tuple(result.records[0]) == ("age in years",)
    assert result.decisions == tuple(model.predict(pd.DataFrame(result.records)))
    assert f"class {result.decisions[0]}" in repr(result)


@pytest.mark.parametrize("command", ["check", "audit"])
def test_within_data_does_not_pin_what_is_tested(command, raw, kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.get_dummies(raw, dtype=int)
    kit.fit("xgb").fit(frame, raw.sex == "M").save_model("model.json")
    frame[raw.sex == "M"].to_csv("men.csv", index=False)
    flags = "--feature", "sex_M", "--data", "men.csv", "--within-data", "--out", "out"
    invoke(main, command, "model.json", *flags)
    assert len(pd.read_csv("out/flipped.csv")) == (raw.sex == "M").sum()


@pytest.mark.parametrize(
    ("names", "verdict"),
    [(["male", "married"], "sensitive"), (["x1", "x2"], "unknown"), (["b_m", "b_w"], "unknown")],
)
def test_flags_that_these_rows_never_have_together_are_not_cleared_as_a_group(raw, names, verdict):
    flags = dict(zip(names, [raw.sex == "M", raw.race < "N"], strict=True))
    table = pd.DataFrame({"age": raw.age, **flags}).astype(int)
    both = table[names].all(axis=1)
    model = DecisionTreeClassifier(random_state=0).fit(table, both | (raw.age > 70))
    rows = table[~both]
    flips = (model.predict(rows.assign(**{names[0]: 1})) != model.predict(rows)).sum()
    result = check(model, names[:1], rows=rows)
    assert flips and result.verdict == verdict
    assert result.flipped_rows == flips or not result.is_count_exact
    alone = check(model, names[:1], rows=rows, domain=Domain(at_most_one=[names[:1]]))
    assert (alone.verdict, alone.flipped_rows) == ("sensitive", flips)
    grouped = check(model, names[:1], rows=rows, domain=Domain(at_most_one=[names]))
    assert grouped.verdict == "insensitive"


def test_a_flag_is_not_blamed_for_its_neighbour(raw):
    is_male = raw.sex == "M"
    table = pd.DataFrame({"male": is_male, "on_leave": ~is_male & (raw.age < 40)}).astype(int)
    model = DecisionTreeClassifier(random_state=0).fit(table, table.on_leave)
    assert check(model, ["male"], rows=table).verdict == "unknown"
    alone = Domain(at_most_one=[["male"]])
    assert check(model, ["male"], rows=table, domain=alone).verdict == "insensitive"


@pytest.mark.parametrize("separator", ["_", " ", "-", ""])
def test_dummies_without_their_first_are_a_group_in_a_few_rows(raw, separator):
    prefix = "race" if separator else ""
    table = pd.get_dummies(raw.race, prefix=prefix, prefix_sep=separator, drop_first=True)
    model = DecisionTreeClassifier(random_state=0).fit(table, raw.race == "B")
    result = check(model, [table.columns[-1]], rows=table[:8])
    if separator:
        assert (result.verdict, result.flipped_rows) == ("sensitive", 8)
        assert result.pair.sum(axis=1).max() == 1
    else:
        assert result.verdict == "unknown" and not result.is_count_exact
