"""LightGBM's models, from the text that it saves."""

import json
import re
from typing import Any

import numpy as np

from offprints.shared.errors import InputError

from .._math.forest import (
    Array,
    Column,
    Forest,
    Nodes,
    Predict,
    bits_of,
    categorical_column,
    columns_of,
    join_trees,
    one_output,
)

_OBJECTIVES = ("binary", "cross_entropy", "multiclass")
_REGRESSION = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
_ZERO = float(np.float32(1e-35))  # An input no larger than this is read as 0.
_NO_MISSING, _ZERO_IS_MISSING, _NAN_IS_MISSING = 0, 1, 2


def from_lightgbm(model: Any) -> tuple[Forest, Predict]:
    """A `Booster`, or the scikit-learn wrapper. Both save and predict up to their best round."""
    booster = model if hasattr(model, "model_to_string") else model.booster_
    return parse_text(booster.model_to_string()), predictor(booster)


def predictor(booster: Any) -> Predict:
    """A booster's own probabilities."""
    return lambda rows: booster.predict(rows, num_threads=1).reshape(len(rows), -1)


def parse_text(text: str) -> Forest:
    """The forest in a saved model."""
    body, ending, rest = text.partition("\nend of trees")
    if not ending:
        raise InputError("The model's text ends in the middle of its trees. Save it again.")
    header, *trees = map(_fields, re.split(r"\nTree=\d+\n", body))
    objective, *options = header.get("objective", "custom").split()
    if "sqrt" in options:
        raise InputError("The model squares the sum of its trees. Train it without `reg_sqrt`.")
    if objective not in _OBJECTIVES + _REGRESSION:
        raise InputError(
            f"The model's objective is {objective}. Give a model with one of "
            f"{', '.join(_OBJECTIVES + _REGRESSION)}."
        )
    outputs, width = int(header["num_tree_per_iteration"]), int(header["max_feature_idx"]) + 1
    settings = dict(option.split(":") for option in options)
    if {int(header["num_class"]), int(settings.get("num_class", 1))} != {outputs}:
        raise ValueError("it states different numbers of classes")
    if len(trees) % outputs:
        raise ValueError("its trees are not one for each class and round")
    scale = float(settings.get("sigmoid", 1))
    scale /= max(1, len(trees) // outputs) if "average_output" in header else 1
    parsed = [_tree(tree, scale, index % outputs, outputs) for index, tree in enumerate(trees)]
    nodes, roots = join_trees(parsed, width)
    columns = columns_of(header["feature_names"].split(" "), width)
    columns, unplaced = _with_categories(columns, nodes, header["feature_infos"].split(" "), rest)
    return Forest(
        library="LightGBM",
        nodes=nodes,
        roots=roots,
        base=np.zeros(outputs),
        link="identity" if objective in _REGRESSION else "logistic" if outputs == 1 else "softmax",
        columns=columns,
        classes=() if objective in _REGRESSION else tuple(range(max(2, outputs))),
        input_type=np.float64,
        missing_range=(-_ZERO, _ZERO),
        frame_labels=unplaced,
        seen_nan=frozenset(column for tree in trees for column in _seen_nan(tree)),
    )


def _seen_nan(tree: dict[str, str]) -> list[int]:
    columns, kinds = (tree.get(name, "").split() for name in ("split_feature", "decision_type"))
    splits = zip(columns, kinds, strict=True)
    return [int(column) for column, kind in splits if int(kind) >> 2 == _NAN_IS_MISSING]


def _fields(section: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _tree(tree: dict[str, str], scale: float, output: int, outputs: int) -> Nodes:
    if tree.get("is_linear", "0") != "0":
        raise InputError("Its leaves are linear models. Train it without `linear_tree`.")

    def numbers(name: str, kind: type = int) -> Array:
        return np.array(tree.get(name, "").split(), dtype=kind)

    leaves, threshold = numbers("leaf_value", float), numbers("threshold", float)
    splits, kind = len(threshold), numbers("decision_type")
    by_set, default_left, missing = kind & 1 > 0, kind & 2 > 0, kind >> 2
    feature, left, right = numbers("split_feature"), numbers("left_child"), numbers("right_child")
    bounds, words = numbers("cat_boundaries"), numbers("cat_threshold")
    # LightGBM trusts a tree's counts, and reads beyond its arrays if they are wrong.
    counts = {len(kind), len(feature), len(left), len(right), int(tree["num_leaves"]) - 1}
    if counts | {len(leaves) - 1} != {splits} or (feature < 0).any():
        raise ValueError("a tree's splits and leaves do not match")
    sets = int(tree["num_cat"])
    if sets != by_set.sum() or (sets and (len(bounds), bounds[-1]) != (sets + 1, len(words))):
        raise ValueError("a tree's categories do not match its splits")
    cut = np.nextafter(threshold, np.inf)
    near_zero = (threshold >= -_ZERO) & (threshold <= _ZERO)
    cut[near_zero] = np.where(threshold[near_zero] < 0, -_ZERO, np.nextafter(_ZERO, 1))
    listed = np.full(splits + len(leaves), None)
    for node in np.flatnonzero(by_set):
        start, end = bounds[int(threshold[node]) :][:2]
        listed[node] = frozenset(bits_of(words[start:end]))

    def pad_for_leaves(values: Array, fill: Any = 0) -> Array:
        return np.concatenate([values, np.full(len(leaves), fill, dtype=values.dtype)])

    return Nodes(
        feature=pad_for_leaves(feature, -1),
        cut=pad_for_leaves(cut),
        left=pad_for_leaves(np.where(left < 0, splits + ~left, left)),
        right=pad_for_leaves(np.where(right < 0, splits + ~right, right)),
        # A split that saw no missing value reads NaN as 0.
        missing_left=pad_for_leaves(
            np.where(missing == _NO_MISSING, cut > 0, default_left) & ~by_set
        ),
        uses_missing_range=pad_for_leaves((missing == _ZERO_IS_MISSING) & ~by_set),
        listed=listed,
        value=one_output(np.concatenate([np.zeros(splits), leaves * scale]), output, outputs),
    )


def _with_categories(
    columns: list[Column], nodes: Nodes, seen: list[str], rest: str
) -> tuple[tuple[Column, ...], list[list[Any]]]:
    """The columns, and the labels that could not be given to any."""
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]$", rest, flags=re.MULTILINE)
    used = {
        int(at)
        for at, members in zip(nodes.feature, nodes.listed, strict=True)
        if members is not None
    }
    indices = sorted(used | set(map(int, declared[1].split(",") if declared else ())))
    stored = re.search(r"^pandas_categorical:(\[.*)$", rest, flags=re.MULTILINE)
    labels = json.loads(stored[1]) if stored else []
    # The labels are of pandas's categorical columns, and nothing says which those were. An ordered
    # one counts as a number, and a column of integers can be declared categorical.
    counts = [1 + max(map(int, re.findall(r"-?\d+", seen[index])), default=-1) for index in indices]
    sizes = list(map(len, labels))
    # LightGBM forgets rare categories. Fewer will do if no numeric column can be an ordered one.
    ranges = (
        re.fullmatch(r"\[\d+:(\d+)\]|none", text)
        for at, text in enumerate(seen)
        if at not in indices
    )
    may_be_ordered = any(found and int(found[1] or 0) < max(sizes, default=0) for found in ranges)
    are_matched = counts == sizes or (len(counts) == len(sizes) and not may_be_ordered)
    for place, index in enumerate(indices):
        columns[index] = categorical_column(
            columns[index], nodes, index, labels[place] if are_matched else None
        )
    return tuple(columns), [] if are_matched else labels
