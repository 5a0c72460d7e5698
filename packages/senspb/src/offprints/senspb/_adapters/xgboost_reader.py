"""XGBoost's models, from the JSON that it saves. Its dumps round, and are not used."""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from .._math.forest import (
    Array,
    Forest,
    Nodes,
    Predict,
    categorical_column,
    columns_of,
    columns_tested,
    join_trees,
    one_output,
)

_WITH_LOGIT_BASE = ("binary:logistic", "reg:logistic")
_OBJECTIVES = (*_WITH_LOGIT_BASE, "binary:logitraw", "multi:softprob", "multi:softmax")
_REGRESSION = (
    "reg:squarederror",
    "reg:squaredlogerror",
    "reg:absoluteerror",
    "reg:pseudohubererror",
    "reg:quantileerror",
)


def from_xgboost(model: Any, missing: float | None) -> tuple[Forest, Predict]:
    """A `Booster`, or one of the scikit-learn wrappers."""
    is_wrapper = hasattr(model, "get_booster")
    booster = model.get_booster() if is_wrapper else model
    document = json.loads(booster.save_raw("json"))
    uses_wrapper = is_wrapper and missing is None
    if uses_wrapper and model.missing is not None and not np.isnan(model.missing):
        missing = model.missing
    elif is_wrapper and missing == 0 and model.missing and not np.isnan(model.missing):
        raise InputError(
            f"The model takes {model.missing} for missing, and cannot take 0 too. Give dense rows."
        )
    forest = read_document(document, stops_early=is_wrapper, missing=missing)
    if is_wrapper and not hasattr(model, "predict_proba") and forest.classes:
        raise InputError(
            f"An {type(model).__name__} with the objective {model.objective} is not read. For a "
            "question about its probabilities, give `model.get_booster()`."
        )
    if uses_wrapper and forest.classes and _gives_probabilities(document):
        return forest, lambda rows: model.predict_proba(rows, validate_features=False)
    return forest, predictor(booster, document, forest, stops_early=is_wrapper, missing=missing)


def saved_by_wrapper(document: dict[str, Any]) -> bool:
    """Whether a file is an `XGBClassifier`'s, which, unlike a booster, stops at its best round."""
    return "scikit_learn" in document["learner"].get("attributes", {})


def predictor(
    booster: Any,
    document: dict[str, Any],
    forest: Forest,
    *,
    stops_early: bool,
    missing: float | None = None,
) -> Predict:
    """A booster's own probabilities."""
    import xgboost

    rounds, is_margin = (0, _rounds(document, stops_early)), not _gives_probabilities(document)

    def predict(rows: Array) -> Array:
        types = {"feature_types": booster.feature_types, "enable_categorical": True}
        matrix = xgboost.DMatrix(
            rows, missing=np.nan if missing is None else missing, nthread=1, **types
        )
        found = booster.predict(
            matrix, iteration_range=rounds, output_margin=is_margin, validate_features=False
        )
        found = found.reshape(len(rows), -1).astype(np.float64)
        return forest.probabilities(found) if is_margin else found

    return predict


def read_document(
    document: dict[str, Any], *, stops_early: bool, missing: float | None = None
) -> Forest:
    """The forest in a saved model. `missing` is None if the user has not said."""
    learner = document["learner"]
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    booster = learner["gradient_booster"]
    if objective not in _OBJECTIVES + _REGRESSION or int(sizes.get("num_target", 1)) > 1:
        raise InputError(
            f"The model's objective is {objective}. Give a model with one target and one of "
            f"{', '.join(_OBJECTIVES + _REGRESSION)}."
        )
    if booster["name"] == "gblinear":
        raise InputError("The model is linear (gblinear), and has no trees to check.")
    model, width = booster.get("gbtree", booster)["model"], int(sizes["num_feature"])
    outputs, count = max(1, int(sizes["num_class"])), len(model["trees"])
    if any(int(tree["tree_param"].get("size_leaf_vector", 0)) > 1 for tree in model["trees"]):
        raise InputError('Its leaves are vectors. Train with multi_strategy="one_output_per_tree".')
    if count % outputs:
        raise ValueError("its trees are not one for each class and round")
    per_round = outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    used = min(count, _rounds(document, stops_early) * per_round or count)
    drops = booster.get("weight_drop") or model.get("weight_drop") or [1] * count
    parts = zip(model["trees"][:used], model["tree_info"], _from_float32(drops), strict=False)
    nodes, roots = join_trees([_tree(*part, outputs) for part in parts], width)

    base = _from_float32(sizes["base_score"].strip("[]").split(","))
    if objective in _WITH_LOGIT_BASE:  # Rounded as XGBoost rounds it, which matters close to 1.
        base = -np.log(_from_float32(1 / base.astype(np.float32) - 1))
    columns = columns_of(learner.get("feature_names"), width)
    stored = model.get("cats", {}).get("enc") or [{}] * width
    for index, kind in enumerate(learner.get("feature_types", ())):
        if kind == "c":
            columns[index] = categorical_column(
                columns[index], nodes, index, _labels(stored[index])
            )
    # Only a DataFrame, which is never sparse to XGBoost, leaves these types in a model.
    saw_frame = bool({"int", "float", "i"} & set(learner.get("feature_types", ())))
    blank = float(np.float32(np.nan if missing is None else missing))
    is_regressor = objective in _REGRESSION
    return Forest(
        library="XGBoost",
        nodes=nodes,
        roots=roots,
        base=np.broadcast_to(base, outputs),
        link="identity" if is_regressor else "logistic" if outputs == 1 else "softmax",
        columns=tuple(columns),
        classes=() if is_regressor else tuple(range(max(2, outputs))),
        input_type=np.float32,
        sum_type=np.float32,
        listed_go_left=False,
        missing_range=(blank, blank),
        seen_nan=_seen_nan(nodes) if np.isnan(blank) else frozenset(),
        zeros_in_doubt=missing is None and not saw_frame,
        remark="" if used == count else f"stopped early, of {count}",
    )


def _seen_nan(nodes: Nodes) -> frozenset[int]:
    """Without NaN in training, all numeric splits send it one way, and all categorical ones."""
    by_set, left = np.not_equal(nodes.listed, np.array(None)), nodes.missing_left
    both_ways = columns_tested(nodes, by_set & left) & columns_tested(nodes, by_set & ~left)
    if not columns_tested(nodes, ~by_set & ~left):  # The exact method's way is left.
        return both_ways
    return both_ways | columns_tested(nodes, ~by_set & left)


def _tree(tree: dict[str, Any], output: int, scale: float, outputs: int) -> Nodes:
    left, numbers = np.array(tree["left_children"]), _from_float32(tree["split_conditions"])
    if not all(0 <= parent < len(left) for parent in tree["parents"][1:]):
        raise ValueError("a node's parent is not in its tree")  # XGBoost would end the process.
    listed = np.full(len(left), None)
    places = (tree.get(f"categories_{name}", ()) for name in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*places, strict=True):
        listed[node] = frozenset(tree["categories"][start : start + size])
    return Nodes(
        feature=np.where(left < 0, -1, tree["split_indices"]),
        cut=numbers,
        left=left,
        right=np.array(tree["right_children"]),
        missing_left=np.array(tree["default_left"], dtype=bool),
        uses_missing_range=np.ones(len(left), dtype=bool),
        listed=listed,
        # A leaf's value is stored as its threshold. `base_weights` may lack the learning rate.
        value=one_output(np.where(left < 0, numbers, 0) * scale, output, outputs),
    )


def _rounds(document: dict[str, Any], stops_early: bool) -> int:
    """The number of boosting rounds that predictions use, or 0 for all."""
    best = document["learner"].get("attributes", {}).get("best_iteration", -1)
    return int(best) + 1 if stops_early else 0


def _gives_probabilities(document: dict[str, Any]) -> bool:
    return document["learner"]["objective"]["name"] not in ("binary:logitraw", "multi:softmax")


def _labels(stored: dict[str, Any]) -> list[Any]:
    values = stored.get("values", [])
    if "offsets" not in stored:
        return values
    text = bytes(value % 256 for value in values)
    if not text.isascii():  # XGBoost counts characters and keeps bytes, so these are cut short.
        return []
    return [text[start:end].decode() for start, end in pairwise(stored["offsets"])]


def _from_float32(numbers: Any) -> Array:
    """Numbers that were float32 before they were written as decimals."""
    return np.array(numbers, dtype=np.float32).astype(np.float64)
