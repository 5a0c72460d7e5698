"""Small models from all three libraries, and an oracle that only calls their `predict_proba`."""

import itertools
import json

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble, tree

from offprints.senspb import load
from offprints.senspb._adapters import solvers
from offprints.senspb._math.encoding import Encoding
from offprints.senspb._method import decider

LEVELS = 5  # Each feature is trained on 0 to 4, so those values meet every interval.
XGB = {"n_estimators": 6, "max_depth": 3, "n_jobs": 1}
LGB = {"n_estimators": 6, "num_leaves": 6, "min_child_samples": 3, "learning_rate": 0.4}
LGB |= {"n_jobs": 1, "verbose": -1}
MODELS = {
    "xgb": lambda: xgboost.XGBClassifier(**XGB),
    "xgb-exact": lambda: xgboost.XGBClassifier(
        **XGB, tree_method="exact", gamma=1.5, base_score=0.8
    ),
    "xgb-dart": lambda: xgboost.XGBClassifier(**XGB, booster="dart", rate_drop=0.5),
    "xgb-parallel": lambda: xgboost.XGBClassifier(**XGB, num_parallel_tree=2, subsample=0.6),
    "xgb-blank": lambda: xgboost.XGBClassifier(**XGB, missing=2.0),
    "lgb": lambda: lightgbm.LGBMClassifier(**LGB, sigmoid=1.7),
    "lgb-dart": lambda: lightgbm.LGBMClassifier(**LGB, boosting_type="dart", drop_rate=0.5),
    "lgb-rf": lambda: lightgbm.LGBMClassifier(
        **LGB, boosting_type="rf", subsample=0.6, subsample_freq=1
    ),
    "lgb-blank": lambda: lightgbm.LGBMClassifier(**LGB, zero_as_missing=True),
    "tree": lambda: tree.DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(6, max_depth=3, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(
        n_estimators=6, learning_rate=0.4, random_state=0
    ),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(
        max_iter=6, max_depth=3, learning_rate=0.4, min_samples_leaf=3
    ),
}


class Kit:
    """What the tests share."""

    names = tuple(MODELS)

    @staticmethod
    def data(seed=0, *, classes=2, missing=False, width=4):
        generator = np.random.default_rng(seed)
        rows = generator.integers(LEVELS, size=(200, width)).astype(float)
        effects = (
            generator.normal(size=(width, LEVELS, classes)) / np.arange(1, width + 1)[:, None, None]
        )
        scores = sum(effects[column, rows[:, column].astype(int)] for column in range(width))
        labels = (2 * scores + generator.gumbel(size=scores.shape)).argmax(axis=1)
        labels[:classes] = range(classes)
        if missing:
            rows[generator.random(rows.shape) < 0.15 * (labels[:, None] + 0.3)] = np.nan
        return rows, labels

    @staticmethod
    def unfitted(name):
        return MODELS[name]()

    @classmethod
    def fit(cls, name, seed=0, **options):
        return MODELS[name]().fit(*cls.data(seed, **options))

    @staticmethod
    def dense(model):
        """Loaded, and if it is XGBoost's, known to be fed dense rows."""
        is_unsure = isinstance(model, xgboost.XGBModel) and np.isnan(model.missing)
        return load(model, missing=np.nan if is_unsure else None)

    @staticmethod
    def table(model, values):
        """The model's probabilities, with an axis for each feature and last for the class."""
        grid = np.array(list(itertools.product(*values)), dtype=float)
        return model.predict_proba(grid).astype(float).reshape(*map(len, values), -1)

    @staticmethod
    def largest_gap(table, features, threshold=0.5):
        """Negative if the decision never flips."""
        if table.shape[-1] == 2:
            most, least = table[..., 1].max(tuple(features)), table[..., 1].min(tuple(features))
            return np.minimum(most - threshold, threshold - least).max()
        rivals = np.stack([np.delete(table, c, -1).max(-1) for c in range(table.shape[-1])], -1)
        leads = (table / (table + rivals) - 0.5).max(tuple(features))
        return np.sort(leads)[..., -2].max()

    @classmethod
    def verdict(cls, table, features, gap, threshold=0.5):
        """The right one. It is "unknown" if not even all features together show the gap."""
        if gap < cls.largest_gap(table, features, threshold):
            return "sensitive"
        could_fail = gap < cls.largest_gap(table, range(table.ndim - 1), threshold)
        return "insensitive" if could_fail else "unknown"

    @staticmethod
    def assert_replays(model, result, features, gap, threshold=0.5):
        found = model.predict_proba(result.pair).astype(float)
        others = np.delete(result.pair, features, axis=1)
        np.testing.assert_array_equal(*others)
        if found.shape[1] == 2:
            assert found[0, 1] >= threshold + gap - 1e-12 and found[0, 1] > threshold
            assert found[1, 1] <= threshold - gap + 1e-12
        else:
            second, best = np.sort(found)[:, -2:].T
            assert (
                len(set(found.argmax(axis=1))) == 2 and (best / (best + second) >= 0.5 + gap).all()
            )

    @staticmethod
    def stumps(path, stumps, *, base=0.5):
        """An XGBoost file with a tree for each (feature, cut, left leaf, right leaf)."""
        width = max(stump[0] for stump in stumps) + 1
        rows = np.arange(40.0).repeat(width).reshape(40, width)
        model = xgboost.XGBClassifier(n_estimators=len(stumps), max_depth=1, learning_rate=0.01)
        document = json.loads(model.fit(rows, np.arange(40) >= 20).get_booster().save_raw("json"))
        trees = document["learner"]["gradient_booster"]["model"]["trees"]
        for stump, (feature, *numbers) in zip(trees, stumps, strict=True):
            stump["split_indices"][0], stump["split_conditions"] = (
                feature,
                list(map(float, numbers)),
            )
        document["learner"]["learner_model_param"]["base_score"] = str(base)
        document["learner"]["feature_types"] = ["float"] * width  # As after a DataFrame: dense.
        path.write_text(json.dumps(document))
        return path


@pytest.fixture
def kit():
    return Kit


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", MODELS)


@pytest.fixture
def in_process(monkeypatch):
    """Solve without a child process, whose start would take most of these tests' time."""

    def solutions(name, arguments, _):
        encoding = Encoding(*arguments)
        found = (solvers.cadical if name == "cadical" else solvers.cp_sat)(encoding.formula)
        truth = next(found, None)
        while truth is not None:
            yield encoding.pair(truth)
            try:
                truth = found.send(encoding.other_leaves(truth))
            except StopIteration:
                return

    monkeypatch.setattr(decider, "solutions", solutions)
