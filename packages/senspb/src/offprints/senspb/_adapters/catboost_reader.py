"""CatBoost's models with numeric and one-hot features, from the JSON that it saves."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import catboost
import numpy as np

from offprints.shared.errors import InputError, first_line

from .._math.forest import (
    Array,
    Column,
    Forest,
    Nodes,
    Predict,
    columns_of,
    join_trees,
    labelled_column,
)
from .rows import Rows, are_real_names

_LINKS: dict[str, Any] = {
    "Logloss": "logistic",
    "CrossEntropy": "logistic",
    "MultiClass": "softmax",
}
_LINKS |= dict.fromkeys(("RMSE", "MAE", "Quantile", "MAPE", "Huber", "Expectile", "Lq"), "identity")


def read_catboost(path: Path, *, is_json: bool) -> Any:
    """The model in a file."""
    try:
        return catboost.CatBoost().load_model(str(path), format="json" if is_json else "cbm")
    except catboost.CatBoostError as error:
        raise InputError(f"CatBoost cannot read it: {first_line(error):.150}") from error


def from_catboost(model: Any, rows: Rows | None) -> tuple[Forest, Predict]:
    """A fitted model. It stores only hashes of its categories, so their labels are the rows'."""
    if not model.is_fitted():
        raise InputError(f"The {type(model).__name__} is not fitted. Call `fit` first.")
    loss = model.get_all_params().get("loss_function", "custom").partition(":")[0]
    if loss not in _LINKS:
        raise InputError(f"The model's loss is {loss}. Give one with {', '.join(_LINKS)}.")
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise InputError("CatBoost's text and embedding features are not read.")
    document = _document(model)
    info, names = document["features_info"], model.feature_names_
    if info.get("ctrs"):
        raise InputError(
            "The model has CatBoost's target statistics (CTRs), which are not read. Train it with "
            "a `one_hot_max_size` that no feature's number of categories exceeds."
        )
    columns = columns_of(names if are_real_names(names) else None, len(names))
    levels = _label_categories(model, info, columns, rows)
    (scale, base), link = document["scale_and_bias"], _LINKS[loss]
    trees = document.get("oblivious_trees") or document["trees"]
    nodes, roots = join_trees([_tree(tree, info, levels, scale) for tree in trees], len(columns))
    outputs = nodes.value.shape[1]
    classes = () if link == "identity" else tuple(model.classes_.tolist()) or (0, 1)
    threshold = model.get_metadata().get("binclass_probability_threshold", 0.5)
    forest = Forest(
        library="CatBoost",
        nodes=nodes,
        roots=roots,
        base=np.broadcast_to(np.array(base or 0.0, dtype=float), outputs),
        link=link,
        columns=tuple(columns),
        classes=classes,
        input_type=np.float32,
        listed_go_left=False,
        seen_nan=frozenset(
            column["flat_feature_index"]
            for column in info.get("float_features", ())
            if column["has_nans"]
        ),
        refuses_nan=frozenset(model.get_cat_feature_indices()),
        threshold=float(threshold),
        learns_from_rows=bool(model.get_cat_feature_indices()),
    )
    kind = "Probability" if classes else "RawFormulaVal"

    def predict(rows: Array) -> Array:
        found = model.predict(_pool(model, columns, rows), prediction_type=kind, thread_count=1)
        return found.reshape(len(rows), -1)

    return forest, predict


def _document(model: Any, pool: Any = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
        return json.loads(path.read_bytes())


def _pool(model: Any, columns: Sequence[Column], rows: Array) -> Any:
    categorical = model.get_cat_feature_indices()
    table = rows.astype(object if categorical else np.float32)
    for at in categorical:
        table[:, at] = [str(columns[at].label(level)) for level in rows[:, at].tolist()]
    return catboost.Pool(table, cat_features=categorical, thread_count=1)


def _label_categories(
    model: Any, info: dict[str, Any], columns: list[Column], rows: Rows | None
) -> dict[tuple[int, int], float]:
    """Give the columns the rows' labels. Returns the level of each column and hash."""
    if not (categorical := model.get_cat_feature_indices()):
        return {}
    if rows is None:
        raise InputError(
            "CatBoost stores only hashes of its categories. Give rows that hold their labels."
        )
    places = rows.places([column.name for column in columns])
    try:
        return _hashed_levels(
            model, info, columns, {at: rows.labels(places[at]) for at in categorical}
        )
    except InputError:  # The model may have been fitted with the spaces around a file's cells.
        cells = {at: rows.labels_as_written(places[at]) for at in categorical}
        return _hashed_levels(model, info, columns, cells)


def _hashed_levels(
    model: Any, info: dict[str, Any], columns: list[Column], cells: dict[int, list[Any]]
) -> dict[tuple[int, int], float]:
    """The same for these cells of each categorical column, if they hold all that the trees test."""
    for at in cells:
        labels = [
            int(label) if isinstance(label, float) and label.is_integer() else label
            for label in dict.fromkeys(cells[at])
        ]
        # CatBoost hashes a whole number as its digits, which is also how a file holds it.
        if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", str(label)) for label in labels):
            labels = list(map(int, labels))
        columns[at] = labelled_column(columns[at].name, labels)
    count = max(len(column.levels or ()) for column in columns)
    table = np.column_stack([np.resize(column.levels or 0.0, count) for column in columns])
    hashed = _document(model, _pool(model, columns, table))["features_info"]["cat_features_hash"]
    hashes = {entry["value"]: entry["hash"] for entry in hashed}
    levels = {
        (at, hashes[str(columns[at].label(level))]): level
        for at in cells
        for level in columns[at].levels or ()
    }
    for column in info["categorical_features"]:
        at = column["flat_feature_index"]
        if any((at, value % 2**32) not in levels for value in column.get("values", ())):
            raise InputError(
                f"The trees test a category of {columns[at].name!r} that no row has, and CatBoost "
                "does not store its label. Give rows with every category."
            )
    return levels


def _nested(tree: dict[str, Any]) -> dict[str, Any]:
    """An oblivious tree in the form of the others. Its last split is the root."""
    splits = tree["splits"] or []
    level = [{"value": value} for value in np.reshape(tree["leaf_values"], (2 ** len(splits), -1))]
    for split in splits:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [{"split": split, "left": left, "right": right} for left, right in pairs]
    return level[0]


def _tree(
    tree: dict[str, Any], info: dict[str, Any], levels: dict[tuple[int, int], float], scale: float
) -> Nodes:
    queue, splits, leaves = [_nested(tree) if "leaf_values" in tree else tree], [], {}
    for at, node in enumerate(queue):
        if "split" in node:
            splits.append((*_split(node["split"], info, levels), len(queue)))
            queue += node["left"], node["right"]
        else:
            splits.append((-1, 0.0, False, None, 0))
            leaves[at] = np.ravel(node["value"])
    feature, border, missing_left, listed, left = map(np.array, zip(*splits, strict=True))
    value = np.zeros((len(queue), len(leaves[len(queue) - 1])))
    value[list(leaves)] = list(leaves.values())
    with np.errstate(over="ignore"):  # The border that parts NaN from all numbers is the largest.
        cut = np.nextafter(border.astype(np.float32), np.float32(np.inf))
    return Nodes(
        feature=feature,
        cut=cut.astype(np.float64),
        left=left,
        right=left + 1,
        missing_left=missing_left,
        uses_missing_range=np.zeros(len(queue), dtype=bool),
        listed=listed,
        value=value * scale,
    )


def _split(
    split: dict[str, Any], info: dict[str, Any], levels: dict[tuple[int, int], float]
) -> tuple[int, float, bool, frozenset[float] | None]:
    """Its column, its border, whether NaN goes left, and the category that goes right."""
    if split["split_type"] == "OneHotFeature":
        at = info["categorical_features"][split["cat_feature_index"]]["flat_feature_index"]
        return at, 0.0, True, frozenset([levels[at, split["value"] % 2**32]])
    column = info["float_features"][split["float_feature_index"]]
    return (
        column["flat_feature_index"],
        split["border"],
        column["nan_value_treatment"] != "AsTrue",
        None,
    )
