"""Each library's models and files, against its own predictions."""

import json
import pickle
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn import ensemble, linear_model, model_selection, pipeline, preprocessing

from offprints.senspb import Ensemble, check, load
from offprints.senspb._adapters import model_files


def assert_predicts(loaded, expected, rows):
    expected = expected[:, 1] if expected.shape[1:] == (2,) else expected
    np.testing.assert_allclose(loaded._parsed(rows), expected, atol=2e-6)


def awkward(loaded, *, nan):
    """Each cut, its neighbours in both precisions, and the values around zero."""
    cuts = loaded._forest.nodes.cut[loaded._forest.nodes.feature >= 0].clip(-1e30, 1e30)
    beside = [np.nextafter(cuts.astype(t), to) for t in ("f4", "f8") for to in (-np.inf, np.inf)]
    values = np.concatenate([cuts, *beside, [0, 1e-36, -1e-36, 1e-34, -1e-34, *[np.nan] * nan] * 9])
    return np.random.default_rng(1).choice(values, (3000, len(loaded.features)))


@pytest.mark.parametrize("classes", [2, 3])
def test_the_parsed_trees_split_as_the_library_does(name, classes, kit):
    rows, labels = kit.data(classes=classes, missing=name != "boosting")
    rows[:, 1:] = (rows[:, 1:] - 2) * [0.1, 1e7 / 3, 1]
    model = kit.fit(name).fit(rows, labels)
    rows = awkward(loaded := load(model), nan=name != "boosting")
    assert_predicts(loaded, model.predict_proba(rows), rows)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.ExtraTreesClassifier(4, random_state=0, class_weight="balanced"),
        ensemble.GradientBoostingClassifier(n_estimators=4, loss="exponential"),
        ensemble.GradientBoostingClassifier(n_estimators=90, init="zero", n_iter_no_change=1),
        xgboost.XGBRFClassifier(n_estimators=4),
        lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=500, verbose=-1),
    ],
    ids=["extra", "exponential", "zero", "xgb-forest", "no split"],
)
def test_other_kinds(model, kit):
    rows, labels = kit.data()
    assert_predicts(load(model.fit(rows, labels)), model.predict_proba(rows), rows)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "binary:logitraw", "base_score": 0.8},
        {"objective": "reg:logistic"},
        {"objective": "multi:softmax", "num_class": 3},
        {"objective": "multi:softprob", "num_class": 2},
    ],
    ids=lambda options: options["objective"],
)
def test_boosters_of_each_objective(options, kit):
    rows, labels = kit.data(classes=options.get("num_class", 2))
    booster = xgboost.train(options, xgboost.DMatrix(rows, labels), 4)
    margins = booster.predict(xgboost.DMatrix(rows), output_margin=True).reshape(len(rows), -1)
    np.testing.assert_allclose(load(booster)._forest.margins(rows), margins, atol=1e-5)
    assert check(booster, [0], gap=0.05).verdict == "sensitive"


def test_early_stopping_is_followed_as_each_object_follows_it(kit, tmp_path):
    (rows, labels), held_out = kit.data(), [kit.data(1)]
    model = xgboost.XGBClassifier(n_estimators=50, early_stopping_rounds=3)
    model.fit(rows, labels, eval_set=held_out, verbose=False).save_model(tmp_path / "wrapper.json")
    (booster := model.get_booster()).save_model(tmp_path / "booster.json")
    for best in (model, tmp_path / "wrapper.json"):
        assert_predicts(load(best), model.predict_proba(rows), rows)
        assert f"stopped early, of {model.best_iteration + 4}" in repr(load(best))
    for whole in (booster, tmp_path / "booster.json"):
        assert_predicts(load(whole), booster.predict(xgboost.DMatrix(rows)), rows)
    light = lightgbm.train(
        {"objective": "binary", "verbose": -1, "early_stopping_round": 3},
        lightgbm.Dataset(rows, labels),
        valid_sets=[lightgbm.Dataset(*held_out[0])],
        keep_training_booster=True,
    )
    assert light.best_iteration < light.num_trees()
    assert_predicts(load(light), light.predict(rows), rows)


def save(model, folder):
    if hasattr(model, "get_booster"):
        model.save_model(path := folder / "model.json")
    elif hasattr(model, "booster_"):
        model.booster_.save_model(path := folder / "model.txt")
    else:
        skops.io.dump(model, path := folder / "model.skops")
    return path


@pytest.mark.parametrize("kind", ["xgb-dart", "lgb", "forest", "boosting", "histogram"])
def test_files_load_without_pickle_and_two_without_their_library(
    kind, kit, tmp_path, monkeypatch, caplog
):
    model, rows = kit.fit(kind), kit.data()[0]
    path = save(model, tmp_path)
    assert_predicts(load(path), model.predict_proba(rows), rows)
    assert check(str(path), [0], gap=0).replayed_on in ("XGBoost", "LightGBM", "scikit-learn")
    if path.suffix != ".skops":
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        assert_predicts(load(path), model.predict_proba(rows), rows)
        monkeypatch.setattr(model_files, "find_spec", lambda _: None)
        result = check(path, [0], gap=0)
        assert result.replayed_on == "the parsed trees" and "is not installed" in caplog.text
        kit.assert_replays(model, result, [0], 0)


def test_ubjson_and_an_older_base_score(kit, tmp_path):
    model, rows = kit.fit("xgb"), kit.data()[0]
    model.save_model(tmp_path / "model.ubj")
    document = json.loads(save(model, tmp_path).read_text())
    sizes = document["learner"]["learner_model_param"]
    sizes["base_score"] = sizes["base_score"].strip("[]")
    (tmp_path / "model.json").write_text(json.dumps(document))
    for file in ("model.ubj", "model.json"):
        assert_predicts(load(tmp_path / file), model.predict_proba(rows), rows)


@pytest.mark.parametrize("kind", ["xgb", "lgb", "histogram"])
def test_a_dataframes_names_and_categories_come_back(kind, kit, tmp_path, caplog):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"Years Here": generator.normal(size=300)})
    frame["town"] = pd.Categorical(generator.choice(["north", "south", "west"], 300))
    frame["floor"] = pd.Categorical(generator.choice([10, 20, 30], 300))
    labels = (frame.town == "south") & (frame.floor == 20) & (frame["Years Here"] > -1)
    model = kit.fit(kind)
    model.set_params(**{"enable_categorical": True} if kind == "xgb" else {}).fit(frame, labels)
    for source in (model, save(model, tmp_path)):
        result = check(source, "town", rows=frame.assign(target=1).iloc[:, ::-1])
        first, second = (list(record.values()) for record in result.records)
        assert first == [frame.iloc[result.start, 0], "south", 20] and second[1] != "south"
        pair = pd.DataFrame([first, second], columns=frame.columns).astype(frame.dtypes)
        assert model.predict_proba(pair)[:, 1] == pytest.approx(result.probabilities)
    assert not caplog.text
    assert check(model, ["years here"], rows=frame.assign(town="East")).moved[0] == "town"
    assert "300 rows have a town that the model does not know, such as 'East'" in caplog.text


def test_a_pipeline_is_read_or_refused_by_name(kit):
    model = kit.fit("forest")
    search = model_selection.GridSearchCV(model, {"max_depth": [2]}, cv=2).fit(*kit.data())
    assert "6 trees" in repr(load(pipeline.make_pipeline("passthrough", search)))
    with pytest.raises(ValueError, match="'normalizer', a Normalizer, is not read"):
        load(pipeline.make_pipeline(preprocessing.Normalizer(), model).fit(*kit.data()))


def test_a_reading_that_disagrees_with_the_library_is_refused(kit):
    loaded = load(kit.fit("xgb", missing=True))
    forest, nodes = loaded._forest, loaded._forest.nodes
    for wrong in (
        replace(nodes, cut=np.nextafter(nodes.cut.astype("f4"), np.inf).astype(float)),
        replace(nodes, missing_left=~nodes.missing_left),
        replace(nodes, value=nodes.value * 1.01),
    ):
        with pytest.raises(ValueError, match="do not predict what XGBoost does"):
            Ensemble(replace(forest, nodes=wrong), loaded._predict)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (xgboost.XGBRegressor(n_estimators=2, objective="count:poisson"), "count:poisson"),
        (xgboost.XGBClassifier(n_estimators=2, objective="binary:hinge"), "binary:hinge"),
        (xgboost.XGBClassifier(n_estimators=2, booster="gblinear"), "no trees"),
        (lightgbm.LGBMRegressor(n_estimators=2, reg_sqrt=True, verbose=-1), "reg_sqrt"),
        (lightgbm.LGBMClassifier(n_estimators=2, linear_tree=True, verbose=-1), "linear_tree"),
        (ensemble.AdaBoostClassifier(n_estimators=2), "AdaBoostClassifier is not read"),
        (
            ensemble.GradientBoostingClassifier(
                n_estimators=2, init=linear_model.LogisticRegression()
            ),
            "init",
        ),
    ],
    ids=range(7),
)
def test_other_models_are_refused_by_name(model, message, kit):
    with pytest.raises(ValueError, match=message):
        load(model.fit(*kit.data()))


def test_what_is_not_fitted_or_no_model_is_refused():
    for model in (
        xgboost.XGBClassifier(),
        lightgbm.LGBMClassifier(),
        ensemble.RandomForestClassifier(),
        7,
    ):
        with pytest.raises(ValueError, match=type(model).__name__):
            load(model)


def test_bad_files_are_named(kit, tmp_path):
    xgb, lgb = (save(kit.fit(kind), tmp_path).read_text() for kind in ("xgb", "lgb"))
    cases = {
        "a pickle": pickle.dumps(kit.fit("tree")),
        "dump of one": json.dumps(kit.fit("lgb").booster_.dump_model()).encode(),
        "is damaged": xgb[:-500].encode(),
        "trees are damaged": xgb.replace('"left_children":[1,', '"left_children":[999,').encode(),
        "middle of its trees": lgb[:1500].encode(),
        "holds a builtins.print": skops.io.dumps(preprocessing.FunctionTransformer(print)),
        "no saved model": b"",
        "HDF5, which is not read": b"\x89HDF\r\n\x1a\n\0",
        "PMML, which is not read": b"<?xml?><PMML>",
        "a binary format": b"\0\0\0?\xff",
        "CatBoost cannot read": b"CBM1\x10\x8f\xfe\x80",
    }
    for message, content in cases.items():
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=f"file: .*{message}"):
            load(tmp_path / "file")
