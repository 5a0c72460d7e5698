"""ONNX graphs that are one `TreeEnsembleClassifier` or `TreeEnsembleRegressor`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from offprints.shared.errors import InputError, first_line

from .._math.forest import Array, Forest, Nodes, Predict, columns_of, columns_tested, join_trees

_ENSEMBLES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")
_COPIES = ("Identity", "Cast", "ZipMap")
_MODES = (b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT", b"BRANCH_GT", b"BRANCH_GTE")
_LINKS: dict[bytes, Any] = {b"LOGISTIC": "logistic", b"SOFTMAX": "softmax", b"NONE": "mean"}
_TYPES = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.DOUBLE: np.float64}


def read_onnx(path: Path) -> Any:
    """The model in a file. No other file that it names is opened."""
    try:
        return onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ValueError(error) from error


def from_onnx(model: Any) -> tuple[Forest, Predict]:
    """A `ModelProto`, replayed on ONNX Runtime."""
    operator, given = _the_ensemble(model.graph)
    fields = {}
    for field in operator.attribute:
        value = onnx.helper.get_attribute_value(field)
        is_tensor = field.name.endswith("_as_tensor")
        fields[field.name.removesuffix("_as_tensor")] = (
            onnx.numpy_helper.to_array(value) if is_tensor else value
        )
    tensor = given.type.tensor_type
    forest = _forest(fields, tensor.shape.dim[1].dim_value, _TYPES[tensor.elem_type])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # Its errors have no other base class.
        raise InputError(f"ONNX Runtime cannot load it: {first_line(error):.200}") from error
    at_once = tensor.shape.dim[0].dim_value  # An export may fix it at 1.

    def run(rows: Array) -> Array:
        found: Any = session.run(None, {given.name: rows.astype(forest.input_type)})[-1]
        if isinstance(found, list):
            found = [[row[label] for label in forest.classes] for row in found]
        return np.reshape(found, (len(rows), -1))

    def predict(rows: Array) -> Array:
        if not at_once:
            return run(rows)
        return np.array([run(np.tile(row, (at_once, 1)))[0] for row in rows])

    return forest, predict


def _the_ensemble(graph: Any) -> tuple[Any, Any]:
    """The graph's one operator with trees, and its input."""
    operators = [node for node in graph.node if node.op_type not in _COPIES]
    if others := [node.op_type for node in operators if node.op_type not in _ENSEMBLES]:
        raise InputError(
            f"The ONNX operator {others[0]} is not read. Export the trees alone, as a "
            f"{' or '.join(_ENSEMBLES)} (ai.onnx.ml up to opset 3)."
        )
    if len(operators) != 1 or len(graph.input) != 1 or operators[0].input[0] != graph.input[0].name:
        raise InputError("The ONNX graph must hold one tree ensemble, which reads its one input.")
    tensor = graph.input[0].type.tensor_type
    if tensor.elem_type not in _TYPES or len(tensor.shape.dim) != 2:
        raise InputError("The ONNX graph's input must be a table of float or double.")
    return operators[0], graph.input[0]


def _forest(fields: dict[str, Any], width: int, input_type: Any) -> Forest:
    names = [label.decode() for label in fields.get("classlabels_strings", ())]
    classes = tuple(fields.get("classlabels_int64s", names))
    transform, total = (
        fields.get("post_transform", b"NONE"),
        fields.get("aggregate_function", b"SUM"),
    )
    is_read = transform in _LINKS and not (len(classes) > 2 and transform == b"LOGISTIC")
    if not (is_read if classes else transform == b"NONE") or total not in (b"SUM", b"AVERAGE"):
        raise InputError(f"ONNX trees with {total.decode()} and {transform.decode()} are not read.")
    if fields.get("n_targets", 1) > 1:
        raise InputError("The model must have one target.")
    trees = _trees(fields, "class" if classes else "target", input_type)
    nodes, roots = join_trees(trees, width)
    outputs, link = nodes.value.shape[1], _LINKS[transform] if classes else "identity"
    base = np.resize(np.array(fields.get("base_values", 0), dtype=float), outputs)
    # Probabilities that are summed as they are count as a mean of larger leaves.
    scale = len(roots) if link == "mean" else 1
    value, base = nodes.value * scale / (len(roots) if total == b"AVERAGE" else 1), base * scale
    if outputs == 2 and link != "softmax":
        value, base = value[:, 1:], base[1:]
    return Forest(
        library="ONNX",
        nodes=replace(nodes, value=np.ascontiguousarray(value)),
        roots=roots,
        base=base,
        link=link,
        columns=tuple(columns_of(None, width)),
        classes=classes,
        input_type=input_type,
        sum_type=np.float32,
        seen_nan=columns_tested(nodes, nodes.missing_left)
        & columns_tested(nodes, ~nodes.missing_left),
    )


def _trees(fields: dict[str, Any], kind: str, input_type: Any) -> Sequence[Nodes]:
    if others := set(fields["nodes_modes"]) - set(_MODES):
        raise InputError(f"ONNX's {min(others).decode()} splits, on categories, are not read.")
    tree, number, feature, modes, yes, no = (
        np.array(fields[f"nodes_{name}"])
        for name in ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids")
    )
    place = {key: at for at, key in enumerate(zip(tree.tolist(), number.tolist(), strict=True))}
    is_leaf, starts = modes == b"LEAF", np.flatnonzero(np.diff(tree, prepend=-1))

    def places(trees: Any, numbers: Any) -> Array:
        return np.array([place[key] for key in zip(trees, numbers, strict=True)], dtype=int)

    first = starts.repeat(np.diff(starts, append=len(tree)))
    yes, no = (places(tree, np.where(is_leaf, number, side)) - first for side in (yes, no))
    outputs = np.array(fields[f"{kind}_ids"])
    outputs *= len(set(outputs)) > 1  # One score for two classes is that of the second.
    value = np.zeros((len(tree), outputs.max() + 1))
    leaves = places(fields[f"{kind}_treeids"], fields[f"{kind}_nodeids"])
    np.add.at(value, (leaves, outputs), fields[f"{kind}_weights"])
    threshold = np.array(fields["nodes_values"], dtype=input_type)
    equal_goes_left = np.isin(modes, (b"BRANCH_LEQ", b"BRANCH_GT"))
    yes_is_left = np.isin(modes, (b"BRANCH_LEQ", b"BRANCH_LT"))
    missing_is_yes = np.array(fields.get("nodes_missing_value_tracks_true") or 0, dtype=bool)
    nodes = Nodes(
        feature=np.where(is_leaf, -1, feature),
        cut=np.where(equal_goes_left, np.nextafter(threshold, np.inf), threshold).astype(float),
        left=np.where(yes_is_left, yes, no),
        right=np.where(yes_is_left, no, yes),
        missing_left=missing_is_yes == yes_is_left,
        uses_missing_range=np.zeros(len(tree), dtype=bool),
        listed=np.full(len(tree), None),
        value=value,
    )
    return [nodes[part] for part in np.split(np.arange(len(tree)), starts[1:])]
