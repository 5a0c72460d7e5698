"""The work of `xgnncert motifs`: fit, test on held-out graphs, and certify every graph."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from offprints.shared.cli.report import Table, finish
from offprints.shared.errors import InputError

from .._math.holdout import balanced_accuracy, held_out
from .._math.partition import IntArray, merge_columns
from .._math.statistics import Featured
from .._method.motif_classifier import Motif, MotifCertificate, MotifClassifier, UnseenTypesError
from .formats import MOTIF_REPORT
from .inputs import GraphDataset
from .options import MotifOptions


def run_motifs(
    dataset: GraphDataset,
    edge_labels: IntArray | None,
    options: MotifOptions,
    out: Path | None,
    *,
    as_json: bool,
) -> None:
    """Show the motifs and their accuracy, and save them with each graph's explanation."""
    classes = _classes(dataset, options.marked)
    labels = (np.asarray(dataset.labels) == classes[1]).astype(np.int64)
    graphs = [_graph(dataset, edge_labels, number) for number in range(len(dataset))]
    test = held_out(labels, options.held_out, options.seed)
    if len(set(labels[test])) < 2:
        raise InputError("A class has too few graphs to test on. Raise --held-out, or add graphs.")
    train = np.setdiff1d(range(len(graphs)), test)
    model = MotifClassifier._fit_arrays(
        [graphs[number] for number in train],
        labels[train],
        edge_labels=None if edge_labels is None else "edge_label",
        penalty=options.penalty,
        balance=options.balance,
        fixed_features=options.fixed_features,
    )
    certificates = [_certify(model, graph) for graph in graphs]
    predicted = np.array([certificate.label for certificate in certificates])
    scores = {
        "accuracy": float((predicted == labels)[test].mean()),
        "accuracy of the commonest class": float(np.bincount(labels[test]).max() / len(test)),
        "balanced accuracy": balanced_accuracy(labels[test], predicted[test]),
    }
    motifs = [
        [_describe(motif, model), motif.copies, round(motif.weight, 3)] for motif in model.motifs
    ]
    result = {
        "data": dataset.name,
        "options": replace(options, edge_labels=edge_labels is not None),
        "held_out": test,
        "test": {name.replace(" ", "_"): score for name, score in scores.items()},
        "graphs": [
            {"graph": number, "label": classes[certificate.label], "edges": certificate.edges}
            for number, certificate in enumerate(certificates)
        ],
    }
    rule = (
        f"{dataset.name}: a graph gets the label {classes[1]} if the weights of its motifs sum to "
        f"more than {model.threshold:.3f}. Numbers are node labels, or [edge labels]."
    )
    guarantee = (
        f"Each of the {predicted.sum()} graphs that got the label {classes[1]} keeps it under any "
        "number of edge flips outside its explanation."
    )
    tables = [
        Table(["Motif", "Copies needed", "Weight"], motifs, rule, guarantee),
        Table(
            [f"On {len(test)} held-out graphs", ""],
            [[name, f"{score:.3f}"] for name, score in scores.items()],
        ),
    ]
    finish(
        MOTIF_REPORT, result, tables, out=out, as_json=as_json, files={"motifs.json": model.save}
    )


def _certify(model: MotifClassifier, graph: Featured) -> MotifCertificate:
    try:
        return model._certify_arrays(graph)
    except UnseenTypesError:  # One data set has one coding, so these types really are new.
        return MotifCertificate(0, (), ())


def _classes(dataset: GraphDataset, marked: int | None) -> list[int]:
    """The two graph labels, with the marked one last."""
    classes = dataset.classes()
    if len(classes) != 2:
        raise InputError(f"{dataset.name} has {len(classes)} classes, and motifs tell two apart.")
    if marked not in (None, *classes):
        raise InputError(f"--marked is {marked}. Give one of the graph labels, {classes}.")
    return sorted(classes, key=lambda label: label == marked)


def _graph(dataset: GraphDataset, edge_labels: IntArray | None, number: int) -> Featured:
    nodes, edge_index = dataset.nodes[number], dataset.edge_indices[number]
    types = np.zeros(len(nodes)) if dataset.node_labels is None else dataset.node_labels[nodes]
    _, rows, same_edge = merge_columns(edge_index, len(nodes))
    x, ends = types[:, None].astype(float), np.sort(edge_index[:, rows], axis=0)
    if edge_labels is None:
        return Featured(x, ends, np.zeros((len(rows), 0)))
    labels = edge_labels[dataset.edge_rows[number]]
    if (differs := np.not_equal(*labels[same_edge])).any():
        later, first = dataset.edge_rows[number][same_edge[:, differs.argmax()]] + 1
        raise InputError(
            f"{dataset.name}_edge_labels.txt: rows {first} and {later} give one edge two labels. "
            "Give its directions and copies the same one, or add --no-edge-labels."
        )
    return Featured(x, ends, labels[rows, None])


def _describe(motif: Motif, model: MotifClassifier) -> str:
    """Such as "path 0 -[1]- 2"."""
    nodes = [f"{model.node_types[node][0]:.0f}" for node in motif.nodes]
    links = [
        f" -[{model.edge_types[edge][0]:.0f}]- " if model.edge_labels else " - "
        for edge in motif.edges
    ]
    walk = "".join(node + link for node, link in zip(nodes, links, strict=False))
    return f"ring {walk.rstrip()}" if motif.is_ring else f"path {walk}{nodes[-1]}"
