"""Pipelines, regressors, CatBoost and ONNX, against brute force on the models' own predictions."""

import itertools
import json

import catboost
import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import skops.io
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime import InferenceSession
from sklearn import calibration, ensemble, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline

from offprints.senspb import Domain, Solver, audit, check, load
from offprints.senspb._cli.app import main
from offprints.senspb._method.kernels import Kernel, compile_kernels
from offprints.senspb._method.verifier import Verifier
from testkit.commands import invoke

pytestmark = pytest.mark.usefixtures("in_process")

BOTH = (Solver(), Solver(shortcuts=False))
VALUES = {
    "age": [0.0, 1.0, 2.0, 3.0, 4.0, np.nan],
    "race": ["A", "B", "None", np.nan],
    "debt": [-2.0, -1.0, 0.0, 1.0, 2.0],
    "sex": ["F", "M"],
}
WHOLE = Domain(bounds={"age": (0, 4), "debt": (-2, 2)}, integers=["age", "debt"])
CAT = {"iterations": 6, "depth": 3, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
SCALERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.PowerTransformer,
    lambda: preprocessing.QuantileTransformer(n_quantiles=20),
)


def everyone(values=VALUES):
    return pd.DataFrame(itertools.product(*values.values()), columns=list(values))


def people(seed, values=VALUES, count=300):
    """Rows, and a score in which each feature matters less than the one before."""
    generator, columns, scores = np.random.default_rng(seed), {}, 0
    for rank, (name, options) in enumerate(values.items(), 1):
        codes = generator.integers(len(options), size=count)
        columns[name] = [options[code] for code in codes]
        scores += generator.normal(size=len(options))[codes] / rank
    return pd.DataFrame(columns), scores - np.median(scores) + generator.normal(0, 0.3, count)


def random_pipeline(seed, model):
    generator = np.random.default_rng(seed)
    numbers = make_pipeline(SimpleImputer(add_indicator=seed % 2 == 0), SCALERS[seed % 6]())
    encoder = (
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OneHotEncoder(drop="first"),
        make_pipeline(SimpleImputer(strategy="most_frequent"), preprocessing.OneHotEncoder()),
        preprocessing.OrdinalEncoder(encoded_missing_value=-1),
    )[generator.integers(4)]
    # XGBoost takes the zeros of sparse output for missing. The histogram booster refuses it.
    is_sparse = isinstance(model, xgboost.XGBModel) and seed % 3 > 0
    columns = make_column_transformer(
        (numbers, ["age"]),
        (encoder, ["sex", "race"]),
        remainder="passthrough",
        sparse_threshold=1.0 * is_sparse,
    )
    return make_pipeline(columns, *[SelectKBest(k=3)] * (seed % 5 == 4), model)


def table_of(model, values=VALUES):
    outputs = getattr(model, "predict_proba", model.predict)(everyone(values)).astype(float)
    return outputs.reshape(*map(len, values.values()), *outputs.shape[1:])


def rows_that_flip(model, rows, features, values=VALUES):
    before, flips = model.predict(rows).ravel(), np.zeros(len(rows), dtype=bool)
    for chosen in itertools.product(*(values[name] for name in features)):
        changed = rows.assign(**dict(zip(features, chosen, strict=True))).astype(rows.dtypes)
        flips |= model.predict(changed).ravel() != before
    return tuple(np.flatnonzero(flips).tolist())


def assert_exact(kit, model, loaded, name, values=VALUES, threshold=0.5):
    table, axis = table_of(model, values), [list(values).index(name)]
    largest = kit.largest_gap(table, axis, threshold)
    gaps = [gap for gap in (largest - 1e-4, largest + 1e-4) if 0 < gap < min(threshold, 0.5)]
    for gap, solver in itertools.product([0, *gaps], BOTH):
        result = check(loaded, [name], gap=gap, threshold=threshold, domain=WHOLE, solver=solver)
        if gap or largest:  # At a tie the oracle does not know the side.
            assert result.verdict == kit.verdict(table, axis, gap, threshold), (gap, solver)
        if result.records:
            pair = pd.DataFrame(result.records).astype(everyone(values).dtypes)
            found = model.predict_proba(pair)
            assert result.probabilities == pytest.approx(
                found if found.shape[1] > 2 else found[:, 1]
            )


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["xgb", "xgb", "xgb", "lgb", "forest", "boosting"]))
)
def test_a_pipelines_verdicts_equal_brute_force(seed, kind, kit):
    rows, scores = people(seed)
    model = random_pipeline(seed, kit.unfitted(kind)).fit(rows, scores > 0)
    loaded = load(model)
    for name in ("age", "race", "sex"):
        assert_exact(kit, model, loaded, name)


@pytest.mark.parametrize("seed", range(100, 116))
def test_no_pass_beside_a_row_that_flips(seed, kit):
    rows, scores = people(seed)
    labels = np.digitize(scores, [0] if seed % 4 else [-0.4, 0.4])
    model, values = kit.unfitted(kit.names[seed % len(kit.names)]), VALUES
    if seed % 2 or isinstance(model, ensemble.GradientBoostingClassifier):
        model = random_pipeline(seed, model)
    else:
        values = VALUES | {"race": [0.0, 1.0, 2.0, np.nan], "sex": [0.0, 1.0]}
        rows = people(seed, values)[0]
    loaded = load(model.fit(rows, labels))
    for features in (["sex"], ["race"], ["debt", "sex"]):
        expected = rows_that_flip(model, rows, features, values)
        result = check(loaded, features, rows=rows)
        assert set(result.flipped) >= set(expected) and result.counted_rows == len(rows)
        assert not expected or (result.verdict, result.moved) == ("sensitive", ())


@pytest.mark.parametrize("classes", [2, 3])
def test_flips_are_counted_exactly_whether_compiled_or_not(classes, kit, monkeypatch):
    rows, scores = people(7)
    model = random_pipeline(7, kit.unfitted("xgb")).fit(
        rows, np.digitize(scores, [0, 0.5][: classes - 1])
    )
    loaded, pairs = load(model), []
    compile_kernels(Verifier(loaded, None, allow_missing=None).grid)
    monkeypatch.setattr(Kernel, "interpreted_seconds", -np.inf)
    for is_compiled in (False, True):
        monkeypatch.setattr(Kernel, "is_compiled", is_compiled)
        for features in (["age"], ["race"], ["sex", "age", "debt"]):
            result = check(loaded, features, rows=rows, domain=WHOLE, gap=0.01)
            assert result.flipped == rows_that_flip(model, rows, features)
            assert result.flipped_rows == len(result.flipped) > 0 and result.is_count_exact
        pairs.append(check(loaded, ["age"]).pair)
        assert Kernel.is_compiled == is_compiled
    np.testing.assert_array_equal(*pairs)
    assert check(loaded, ["age"]).flipped_rows is None


@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.parametrize("kind", ["xgb", "lgb-dart", "boosting", "forest"])
def test_calibration(kind, method, kit):
    if method == "temperature" and not hasattr(calibration, "_TemperatureScaling"):
        pytest.skip("scikit-learn has it from 1.8")
    rows, scores = people(3)
    if kind == "xgb":
        inner = random_pipeline(3, kit.unfitted(kind)).fit(rows, scores > 0)
        model = CalibratedClassifierCV(FrozenEstimator(inner), method=method)
    else:
        model = random_pipeline(
            3, CalibratedClassifierCV(kit.unfitted(kind), method=method, ensemble=False)
        )
    loaded = load(model.fit(rows, scores > 0.3))
    for name in ("race", "sex"):
        assert_exact(kit, model, loaded, name, threshold=0.31)


def test_what_mixes_columns_or_models_is_refused(kit):
    rows, labels = kit.data()
    for model, message in [
        (make_pipeline(KNNImputer(), kit.unfitted("tree")), "'knnimputer', a KNNImputer"),
        (
            make_pipeline(preprocessing.FunctionTransformer(np.sin), kit.unfitted("tree")),
            "FunctionT",
        ),
        (make_pipeline(SimpleImputer(missing_values=2), kit.unfitted("tree")), "takes 2 for"),
        (CalibratedClassifierCV(kit.unfitted("tree")), "ensemble=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(model.fit(rows, labels))


def test_a_pipeline_takes_new_labels_dropped_texts_and_float32_from_the_rows(kit):
    rows, scores = people(5, count=600)
    rows = rows.assign(debt=np.float32(scores * 1000 + 5e4), note="x")
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["sex", "race"]),
        (preprocessing.StandardScaler(), ["debt"]),
    )
    model = make_pipeline(columns, xgboost.XGBClassifier(n_estimators=30, n_jobs=1))
    loaded = load(model.fit(rows, np.sin(40 * scores) + (rows.sex == "F") > 0.5))
    rows.loc[::3, "race"] = "New"
    result = check(loaded, ["sex_M"], rows=rows)
    assert result.features == ("sex",) and result.flipped == rows_that_flip(model, rows, ["sex"])
    assert result.records[0]["note"] == "x"
    limited = check(loaded, ["sex"], rows=rows, domain=Domain(bounds={"race": ["New"]}))
    assert limited.counted_rows == 200 and limited.records[0]["race"] == "New"
    assert "leaves out 400" in repr(limited)


def test_a_power_that_overflows_and_an_encoder_of_objects(kit):
    rows, scores = people(8)
    rows = rows.assign(debt=1 - np.exp(scores) / 200, age=rows.age > 1)  # Its power is huge.
    columns = make_column_transformer(
        (preprocessing.OrdinalEncoder(), ["sex"]),
        (preprocessing.PowerTransformer(), ["debt"]),
        ("passthrough", ["age"]),
        ("passthrough", ["age", "debt"]),
    )
    model = make_pipeline(columns, kit.unfitted("histogram").set_params(categorical_features=[0]))
    model.fit(rows, scores + (rows.sex == "F") > 0.5)
    assert check(model, ["sex"], rows=rows).flipped == rows_that_flip(model, rows, ["sex"]) != ()


REGRESSORS = {
    "xgb": lambda: xgboost.XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1),
    "lgb": lambda: lightgbm.LGBMRegressor(n_estimators=6, num_leaves=6, n_jobs=1, verbose=-1),
    "forest": lambda: ensemble.RandomForestRegressor(5, max_depth=3, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=6, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=6, max_depth=3),
    "catboost": lambda: catboost.CatBoostRegressor(**CAT),
}


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_regressors_verdicts_equal_brute_force(kind):
    rows, scores = people(2)
    model = random_pipeline(2, REGRESSORS[kind]()).fit(rows, 5e4 + 1e4 * scores)
    loaded, largest = load(model), np.ptp(table_of(model), axis=1).max()
    for solver, (share, verdict) in itertools.product(
        BOTH, [(0.999, "sensitive"), (1.001, "insensitive")]
    ):
        result = check(loaded, ["race"], difference=share * largest, domain=WHOLE, solver=solver)
        assert result.verdict == verdict
    changes = [
        model.predict(rows.assign(race=race).astype(rows.dtypes)) - model.predict(rows)
        for race in VALUES["race"]
    ]
    difference = 0.61 * largest
    finding = audit(loaded, ["race"], difference=difference, domain=WHOLE, rows=rows)["race"]
    assert finding.flipped_rows == (np.abs(changes).max(axis=0) >= difference).sum() > 0
    assert largest - 0.01 * difference <= finding.low <= largest <= finding.high
    with pytest.raises(ValueError, match="Give `difference`"):
        check(loaded, ["race"])


@pytest.mark.parametrize(
    ("options", "cuts"),
    [({}, [0]), ({"grow_policy": "Depthwise", "nan_mode": "Max"}, [0]), ({}, [-0.4, 0.4])],
)
def test_catboost(options, cuts, kit, tmp_path):
    values = VALUES | {"race": ["A", "B", "None"], "sex": [3, 7]}
    rows, scores = people(4, values)
    model = catboost.CatBoostClassifier(
        **CAT, **options, cat_features=["race", "sex"], one_hot_max_size=3
    )
    model.fit(rows, np.digitize(scores, cuts)).save_model(path := str(tmp_path / "model.cbm"))
    for source, name in ((model, "age"), (path, "race"), (model, "sex")):
        assert_exact(kit, model, load(source, rows=rows), name, values)
    assert check(path, ["race"], rows=rows).flipped == rows_that_flip(model, rows, ["race"], values)
    rows.to_csv(table := tmp_path / "rows.csv", index=False)
    outcome = invoke(main, "check", path, "--feature", "age", "--data", table, "--bounds", "sex=5:")
    assert f"of the {(rows.sex == 7).sum()} rows" in outcome.out
    for given, message in ((None, "only hashes"), (rows.assign(race="A"), "that no row has")):
        with pytest.raises(ValueError, match=message):
            check(model, ["race"], rows=given)


def test_catboosts_target_statistics_are_refused():
    rows, scores = people(4, VALUES | {"race": list("ABCDE")})
    model = catboost.CatBoostClassifier(**CAT, cat_features=["race", "sex"]).fit(rows, scores > 0)
    with pytest.raises(ValueError, match="one_hot_max_size"):
        load(model, rows=rows)


class Runtime:
    """An ONNX model with the interface that the oracle asks."""

    def __init__(self, graph):
        self.session = InferenceSession(graph.SerializeToString())

    def predict_proba(self, rows):
        found = self.session.run(None, {self.session.get_inputs()[0].name: np.float32(rows)})[-1]
        return np.array([list(row.values()) for row in found] if isinstance(found, list) else found)


def sklearn_to_onnx(model, rows):
    reason = "skl2onnx does not yet import with this scikit-learn"
    return pytest.importorskip("skl2onnx", reason=reason, exc_type=ImportError).to_onnx(model, rows)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["xgb", "lgb", "forest", "boosting", "catboost"])
def test_onnx(kind, classes, kit, tmp_path):
    rows, labels = kit.data(3, classes=classes, missing=kind in ("xgb", "lgb"), width=3)
    path, types = tmp_path / "model.onnx", [("x", FloatTensorType([None, 3]))]
    if kind == "catboost":
        catboost.CatBoostClassifier(**CAT).fit(rows, labels).save_model(str(path), format="onnx")
        graph = onnxmltools.load_model(str(path))
    elif kind in ("xgb", "lgb"):
        convert = onnxmltools.convert_xgboost if kind == "xgb" else onnxmltools.convert_lightgbm
        graph = convert(kit.unfitted(kind).fit(rows, labels), initial_types=types)
    else:
        graph = sklearn_to_onnx(kit.unfitted(kind).fit(rows, labels), np.float32(rows))
    path.write_bytes(graph.SerializeToString())
    table = kit.table(Runtime(graph), [[-99, 0, 1, 2, 3, 4, 99, np.nan]] * 3)
    for source, feature in ((graph, 0), (path, 2)):
        largest = kit.largest_gap(table, [feature])
        for gap in np.clip([largest - 1e-4, largest + 1e-4], 0, 0.499):
            result = check(source, [feature], gap=gap, allow_missing=True)
            assert result.verdict == kit.verdict(table, [feature], gap)


def test_an_onnx_regressor_and_another_operator(kit):
    rows, labels = kit.data(3, width=3)
    model = REGRESSORS["forest"]().fit(rows, labels)
    graph = sklearn_to_onnx(model, np.float32(rows))
    table = model.predict(list(itertools.product(range(5), repeat=3))).reshape(5, 5, 5)
    largest = np.ptp(table, axis=1).max()
    verdicts = [check(graph, [1], difference=largest * share).verdict for share in (0.99, 1.01)]
    assert verdicts == ["sensitive", "insensitive"]
    scaled = make_pipeline(preprocessing.StandardScaler(), model).fit(rows, labels)
    with pytest.raises(ValueError, match="operator Scaler"):
        load(sklearn_to_onnx(scaled, np.float32(rows)))


def test_the_commands_list_a_saved_pipelines_flips(kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, scores = people(6)
    model = random_pipeline(6, kit.unfitted("forest")).fit(rows, scores > 0)
    skops.io.dump(model, "model.skops")
    rows.to_csv("rows.csv", index=False)
    given, expected = ("model.skops", "--data", "rows.csv"), rows_that_flip(model, rows, ["race"])
    outcome = invoke(main, "check", *given, "--feature", "race", "--out", "one")
    assert outcome.code == 1 and f"{len(expected)} of the 300 rows change" in outcome.out
    listed = pd.read_csv("one/flipped.csv", index_col="row", keep_default_na=False, na_values="")
    pd.testing.assert_frame_equal(
        listed, rows.iloc[list(expected)], check_dtype=False, check_names=False
    )
    found = json.loads(
        invoke(main, "audit", *given, "--tolerance", 1, "--json", "--out", "all").out
    )
    counts = [finding["flipped_rows"] for finding in found["data"]["findings"]]
    assert counts == sorted(counts, reverse=True) and len(pd.read_csv("all/flipped.csv")) == sum(
        counts
    )
