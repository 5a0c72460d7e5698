"""Scikit-learn's trees, forests and both boosters."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_regressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from offprints.shared.errors import InputError, require_extra

from .._math.forest import (
    Array,
    Column,
    Forest,
    Nodes,
    Predict,
    bits_of,
    columns_of,
    columns_tested,
    join_trees,
    labelled_column,
    one_output,
)
from .feed import Feed, predictor

_FORESTS = (
    DecisionTreeClassifier,
    ensemble.RandomForestClassifier,
    ensemble.ExtraTreesClassifier,
    DecisionTreeRegressor,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesRegressor,
)
_BOOSTERS = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HIST_BOOSTERS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
# What these models hold beyond what skops trusts. Their nodes are checked before any is run.
_TRUSTED = (
    "functools.partial",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.tree._tree.Tree",
    "sklearn.utils.validation.check_array",
)


def read_skops(path: Path) -> Any:
    """The estimator in a skops file, if it holds nothing else."""
    require_extra("skops", package="senspb", extra="skops")
    import skops.io

    untrusted = skops.io.get_untrusted_types(file=path)
    if others := [name for name in untrusted if name not in _TRUSTED]:
        raise InputError(
            f"It holds a {others[0]}, which is not loaded. Save the scikit-learn model alone, "
            "or load the file yourself in Python."
        )
    return skops.io.load(path, trusted=untrusted)


def from_sklearn(model: Any) -> tuple[Forest, Predict]:
    """A fitted classifier or regressor."""
    if not isinstance(model, _FORESTS + _BOOSTERS + _HIST_BOOSTERS):
        raise InputError(
            f"A {type(model).__name__} is not read. Of scikit-learn, give a decision tree, a "
            "random forest, extra trees or a gradient booster."
        )
    if not hasattr(model, "n_features_in_"):
        raise InputError(f"The {type(model).__name__} is not fitted. Call `fit` first.")
    if getattr(model, "n_outputs_", 1) > 1 or len(getattr(model, "classes_", (0, 1))) < 2:
        raise InputError("The model must have one target, with two classes or more.")
    if getattr(model, "loss", None) in ("poisson", "gamma"):
        raise InputError(
            f"With the loss {model.loss}, a prediction is no sum of trees. Use another."
        )
    columns = columns_of(list(getattr(model, "feature_names_in_", ())), model.n_features_in_)
    if isinstance(model, _FORESTS):
        forest = _random_forest(model, columns)
    elif isinstance(model, _BOOSTERS):
        forest = _gradient_boosting(model, columns)
    else:
        forest = _hist_gradient_boosting(model, columns)
    names = getattr(model, "feature_names_in_", None)
    return forest, predictor(model, Feed(forest.columns, names, {}, is_sparse=False))


def _random_forest(model: Any, columns: list[Column]) -> Forest:
    trees, seen_nan = [], set()
    for estimator in getattr(model, "estimators_", [model]):
        shares = estimator.tree_.value[:, 0]
        trees.append(_tree(estimator.tree_, shares[:, 1:] if shares.shape[1] == 2 else shares))
        seen_nan |= _seen_nan(trees[-1], estimator.tree_.n_node_samples)
    forest = _forest(model, trees, columns, np.zeros(trees[0].value.shape[1]), np.float32)
    return replace(forest, link="mean", seen_nan=frozenset(seen_nan))


def _gradient_boosting(model: Any, columns: list[Column]) -> Forest:
    if model.init not in (None, "zero"):
        raise InputError("The model starts from its `init` estimator, which is no tree.")
    outputs, scale = model.estimators_.shape[1], 2 if model.loss == "exponential" else 1
    rate = scale * model.learning_rate
    trees = [
        _tree(regressor.tree_, one_output(regressor.tree_.value[:, 0, 0] * rate, output, outputs))
        for stage in model.estimators_
        for output, regressor in enumerate(stage)
    ]
    base = scale * model._raw_predict_init(np.zeros((1, len(columns))))[0]
    return replace(_forest(model, trees, columns, base, np.float32), takes_nan=False)


def _tree(tree: Any, values: Array) -> Nodes:
    is_leaf, threshold = tree.children_left < 0, tree.threshold
    # The input is cast to float32, and compared with a threshold that is not.
    near = threshold.astype(np.float32)
    cut = np.where(near > threshold, near, np.nextafter(near, np.float32(np.inf)))
    return Nodes(
        feature=np.where(is_leaf, -1, np.abs(tree.feature)),
        cut=cut.astype(np.float64),
        left=tree.children_left,
        right=tree.children_right,
        missing_left=tree.missing_go_to_left.astype(bool),
        uses_missing_range=np.zeros(len(cut), dtype=bool),
        listed=np.full(len(cut), None),
        value=values * is_leaf[:, None],
    )


def _hist_gradient_boosting(model: Any, columns: list[Column]) -> Forest:
    # The model moves its categorical columns to the front, and numbers their categories anew.
    is_categorical = np.broadcast_to(model.is_categorical_, len(columns)).astype(bool)
    places = np.argsort(~is_categorical, kind="stable")
    if is_categorical.any():
        encoder = model._preprocessor.named_transformers_["encoder"]
        for index, known in zip(places, encoder.categories_, strict=False):
            labels = tuple(
                label for label in known.tolist() if label == label and label is not None
            )
            columns[index] = labelled_column(columns[index].name, labels)
    trees = [
        _hist_tree(tree, places, columns, output, len(stage))
        for stage in model._predictors
        for output, tree in enumerate(stage)
    ]
    counts = (tree.nodes["count"] for stage in model._predictors for tree in stage)
    forest = _forest(model, trees, columns, model._baseline_prediction[0], np.float64)
    return replace(forest, seen_nan=frozenset().union(*map(_seen_nan, trees, counts)))


def _seen_nan(tree: Nodes, counts: Array) -> frozenset[int]:
    """A split that saw no NaN in training sends it to the child with more samples."""
    left, right = (counts.take(side, mode="clip") for side in (tree.left, tree.right))
    to_smaller = np.where(tree.missing_left, left < right, right < left)
    return columns_tested(tree, to_smaller | np.isinf(tree.cut))


def _hist_tree(tree: Any, places: Array, columns: list[Column], output: int, outputs: int) -> Nodes:
    nodes = tree.nodes
    is_leaf, feature = nodes["is_leaf"].astype(bool), places[nodes["feature_idx"]]
    listed = np.full(len(nodes), None)
    for node in np.flatnonzero(nodes["is_categorical"].astype(bool) & ~is_leaf):
        codes = bits_of(tree.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        levels = columns[feature[node]].levels or ()
        listed[node] = frozenset(levels[code] for code in codes if code < len(levels))
    return Nodes(
        feature=np.where(is_leaf, -1, feature),
        cut=np.nextafter(nodes["num_threshold"], np.inf),
        left=nodes["left"].astype(np.int64),
        right=nodes["right"].astype(np.int64),
        missing_left=nodes["missing_go_to_left"].astype(bool),
        uses_missing_range=np.zeros(len(nodes), dtype=bool),
        listed=listed,
        value=one_output(nodes["value"] * is_leaf, output, outputs),
    )


def _forest(
    model: Any, trees: list[Nodes], columns: list[Column], base: Array, input_type: type
) -> Forest:
    nodes, roots = join_trees(trees, len(columns))
    return Forest(
        library="scikit-learn",
        nodes=nodes,
        roots=roots,
        base=base,
        link="identity" if is_regressor(model) else "logistic" if len(base) == 1 else "softmax",
        columns=tuple(columns),
        classes=() if is_regressor(model) else tuple(model.classes_.tolist()),
        input_type=input_type,
        takes_nan=model.__sklearn_tags__().input_tags.allow_nan,
    )
