"""The monotone classifier, against NetworkX and against every graph on a few nodes."""

import itertools
import json
import subprocess
import sys
import tracemalloc

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import sparse, special
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import OneHotDegree

from offprints.shared.errors import InputError
from offprints.xgnncert import Motif, MotifClassifier
from offprints.xgnncert._cli.app import main
from offprints.xgnncert._math import motifs as motifs_module
from offprints.xgnncert._math.motifs import count_copies, find_copies, fit_weights
from testkit.commands import invoke

PAIRS = list(itertools.combinations(range(5), 2))


def as_data(edges, colours, label=0, **attributes):
    edge_index = torch.tensor(list(edges)).long().view(-1, 2).T
    return Data(torch.eye(3)[list(colours)], edge_index, y=torch.tensor([label]), **attributes)


@pytest.fixture(scope="module")
def ringed():
    """Random colours, with a ring of six in class 1 and a ring of five in class 0."""
    generator, graphs = np.random.default_rng(0), []
    for number in range(60):
        size = 5 + number % 2
        tail = [(generator.integers(node), node) for node in range(size, 12)]
        colours = [0] * 6 + generator.integers(3, size=6).tolist()
        graphs.append(as_data([*nx.cycle_graph(size).edges, *tail], colours, number % 2))
    return graphs


@pytest.mark.parametrize("size", [7, 10, 13])  # From trees and lone edges to fused rings.
@pytest.mark.parametrize("seed", range(4))
def test_copies_are_those_of_networkx_and_equal_shapes_are_isomorphic(seed, size):
    graph, generator = nx.gnm_random_graph(9, size, seed=seed), np.random.default_rng(seed)
    nodes = generator.integers(2, size=9).tolist()
    edges = {edge: int(generator.random() < 0.2) for edge in graph.edges}
    walks = [[*ring, ring[0]] for ring in nx.simple_cycles(graph, length_bound=8)]
    for u, v in itertools.combinations(graph, 2):
        walks += nx.all_simple_paths(graph, u, v, cutoff=3)
    counts = count_copies(nodes, edges)
    copies = find_copies(nodes, edges, frozenset(counts))
    found = sorted(sorted(copy) for some in copies.values() for copy in some)
    assert found == sorted(sorted(tuple(sorted(e)) for e in itertools.pairwise(w)) for w in walks)
    for shape, some in copies.items():  # Alone, a shape prunes the search the most.
        assert find_copies(nodes, edges, frozenset([shape])) == {shape: some}
        assert counts[shape] == len(some)

    def canonical(copy):
        part = nx.Graph([(*edge, {"type": edges[edge]}) for edge in copy])
        nx.set_node_attributes(part, dict(enumerate(nodes)), "type")
        return nx.weisfeiler_lehman_graph_hash(part, "type", "type", iterations=4)

    hashes = [set(map(canonical, some)) for some in copies.values()]
    assert {len(some) for some in hashes} == {1} and len(set().union(*hashes)) == len(copies)


def test_the_weights_meet_the_conditions_of_a_constrained_optimum():
    generator = np.random.default_rng(0)
    present = generator.integers(2, size=(400, 4))
    labels = generator.random(400) < special.expit(present @ [3, 2, -2, 0] - 2)
    weights, threshold = fit_weights(sparse.csr_array(present), labels, np.full(400, 1 / 400), 0.01)
    values = torch.tensor([*weights, threshold], requires_grad=True)
    logits = torch.tensor(present).double() @ values[:4] - values[4]
    loss = torch.binary_cross_entropy_with_logits(logits, torch.tensor(labels).double()).mean()
    (slope,) = torch.autograd.grad(loss + 0.01 * values[:4].sum(), values)
    assert weights[0] > weights[1] > weights[2] == 0
    assert slope[values > 0].abs().max() < 1e-4 and (slope[values == 0] > 0).all()


@pytest.mark.parametrize("colours", [(0, 0, 0, 0, 0), (0, 1, 0, 0, 1)])
def test_no_set_of_flips_breaks_a_certificate_on_five_nodes(colours):
    motifs = (
        Motif(is_ring=True, nodes=(0, 0, 0), edges=(0, 0, 0), copies=1, weight=0.7),
        Motif(is_ring=False, nodes=(0, 1, 0), edges=(0, 0), copies=2, weight=0.6),
        Motif(is_ring=False, nodes=(0, 0, 0, 0), edges=(0, 0, 0), copies=3, weight=0.5),
        Motif(is_ring=False, nodes=(0, 1), edges=(0,), copies=1, weight=0.2),
    )
    model = MotifClassifier(motifs, 0.75, tuple(map(tuple, np.eye(3))), ((),), None)
    graphs = [frozenset(some) for size in range(11) for some in itertools.combinations(PAIRS, size)]
    labels = {edges: model.predict(as_data(edges, colours)) for edges in graphs}
    assert 100 < sum(labels.values()) < 924
    for edges in graphs:
        certificate = model.certify(as_data(edges, colours))
        kept = frozenset(certificate.edges)
        assert certificate.label == labels[edges] and kept <= edges
        assert certificate.survives_without_edges == (labels[frozenset()] == certificate.label)
        if certificate.label:
            assert all(labels[other] for other in graphs if kept <= other)
            assert not any(labels[kept - {edge}] for edge in kept)
        else:
            assert not any(labels[other] for other in graphs if other <= edges)


def test_it_finds_the_ring_and_survives_a_file(ringed, tmp_path):
    model = MotifClassifier.fit(ringed[:40])
    assert [model.predict(graph) for graph in ringed[40:]] == [0, 1] * 10
    ring = tuple(sorted(map(tuple, map(sorted, nx.cycle_graph(6).edges))))
    assert {model.certify(graph).edges for graph in ringed[41::2]} == {ring}
    model.save(path := tmp_path / "motifs.json")
    assert MotifClassifier.load(path) == model
    stored = json.loads(path.read_text())
    stored["data"]["motifs"][0]["weight"] = -1
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=r"damaged.*weight"):
        MotifClassifier.load(path)


def test_edge_types_count_and_unknown_ones_match_nothing():
    def path(kind, label=0):
        edge_attr = torch.tensor([0, kind, 0])
        return as_data([(0, 1), (1, 2), (2, 3)], [0] * 4, label, edge_attr=edge_attr)

    graphs = [path(label, label) for label in (0, 1) * 10]
    model = MotifClassifier.fit(graphs, edge_labels="edge_attr")
    assert [model.predict(path(kind)) for kind in (0, 1, 2)] == [0, 1, 0]
    assert (1, 2) in model.certify(path(1)).edges
    with pytest.raises(ValueError, match="No short paths or rings mark class 1"):
        MotifClassifier.fit(graphs)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16])
def test_one_hot_features_may_have_any_dtype(ringed, dtype):
    graphs = [Data(graph.x.to(dtype), graph.edge_index, y=graph.y) for graph in ringed]
    assert MotifClassifier.fit(graphs) == MotifClassifier.fit(ringed)


def test_bad_input_is_refused(ringed, monkeypatch):
    model, fit, edges = MotifClassifier.fit(ringed), MotifClassifier.fit, ringed[0].edge_index
    both_ways = [
        Data(g.x, torch.hstack([g.edge_index, g.edge_index.flip(0)]), y=g.y) for g in ringed
    ]
    for words, call in {
        "follows from the degrees": lambda: fit(list(map(OneHotDegree(9), both_ways))),
        "distinct rows": lambda: fit([Data(torch.randn(12, 2), edges, y=g.y) for g in ringed]),
        "a list of Data": lambda: fit(iter(ringed)),
        "Give both 0 and 1": lambda: fit(ringed[::2]),
        "There is no `edge_attr`": lambda: fit(ringed, edge_labels="edge_attr"),
        "has 2 features": lambda: model.predict(Data(torch.ones(12, 2), edges)),
        "Give one graph": lambda: model.certify(Batch.from_data_list(ringed[:2])),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    monkeypatch.setattr(motifs_module, "_MOST_WALKS", 1000)
    with pytest.raises(ValueError, match="sparse graphs"):
        model.predict(as_data(nx.complete_graph(8).edges, [0] * 8))


def test_a_fit_that_names_one_class_for_all_is_refused():
    """Each of three kinds of edge makes class 1 likelier, but none makes it the likelier class."""
    kinds = [0] * 60 + [1, 2, 3] * 10
    labels = [0] * 59 + [1] + [0] * 18 + [1] * 12
    graphs = [
        Data(torch.full((2, 1), kind), torch.tensor([[0], [1]]), y=torch.tensor([label]))
        for kind, label in zip(kinds, labels, strict=True)
    ]
    with pytest.raises(ValueError, match="no better than naming one class"):
        MotifClassifier.fit(graphs, penalty=0.001)
    assert MotifClassifier.fit(graphs, penalty=0.001, balance=True).predict(graphs[-1]) == 1


def test_the_command_finds_the_ring_and_saves_each_explanation(tmp_path):
    files = {"A": [], "graph_indicator": [], "graph_labels": []}
    for number, (ring, nodes) in enumerate((r, n) for r in (4, 5, 6) for n in range(8, 18)):
        first = len(files["graph_indicator"]) + 1
        edges = [(0, ring - 1)] + [(node, node + 1) for node in range(nodes - 1)]
        files["A"] += [f"{first + a}, {first + b}" for u, v in edges for a, b in ((u, v), (v, u))]
        files["graph_indicator"] += [number + 1] * nodes
        files["graph_labels"].append(-1 if ring == 6 else 1)
    (data := tmp_path / "data").mkdir()
    for kind, lines in files.items():
        (data / f"R_{kind}.txt").write_text("\n".join(map(str, lines)))
    outcome = invoke(main, "motifs", data, "--marked=-1", "--out", tmp_path / "out")
    assert outcome.code == 0 and "ring 0 - 0 - 0 - 0 - 0 - 0 -" in outcome.out
    report = json.loads((tmp_path / "out/motif-report.json").read_text())["data"]
    assert report["test"]["accuracy"] == 1
    assert [graph["label"] for graph in report["graphs"]] == files["graph_labels"]
    assert report["graphs"][-1]["edges"] == [[0, 1], [0, 5], [1, 2], [2, 3], [3, 4], [4, 5]]
    assert MotifClassifier.load(tmp_path / "out/motifs.json").motifs[0].is_ring
    assert report["options"]["edge_labels"] is False
    invoke(main, "motifs", data, "--edge-labels").assert_refused("R_edge_labels.txt is missing")
    (data / "R_node_attributes.txt").write_text("nan\n")  # The command does not use them.
    (data / "R_edge_labels.txt").write_text("7\n" * len(files["A"]))
    assert "ring 0 -[7]- 0" in invoke(main, "motifs", data, "--marked=-1").out
    assert "ring 0 - 0" in invoke(main, "motifs", data, "--marked=-1", "--no-edge-labels").out
    outcome = invoke(main, "motifs", data, "--marked", 5)
    assert outcome.code == 2 and "one of the graph labels, [-1, 1]" in outcome.err
    (data / "R_edge_labels.txt").write_text("7\n" * (len(files["A"]) - 1) + "8\n")
    rows = f"rows {len(files['A']) - 1} and {len(files['A'])} give one edge two labels"
    invoke(main, "motifs", data, "--marked=-1").assert_refused("R_edge_labels.txt", rows)


def test_the_command_needs_no_torch_and_agrees_with_python(tmp_path):
    """On graphs with self-loops, and with edges that are repeated or one-way."""
    generator, graphs = np.random.default_rng(0), []
    for _ in range(60):
        x, ends = generator.integers(2, size=(7, 1)), generator.integers(7, size=(2, 12))
        label = any(nx.triangles(nx.Graph(ends.T.tolist())).values())
        x, ends, y = torch.tensor(x), torch.tensor(ends), torch.tensor([int(label)])
        graphs.append(Data(x, ends, y=y, edge_label=ends.prod(dim=0) % 2))
    batch = Batch.from_data_list(graphs)
    files = {"A": batch.edge_index.T + 1, "graph_indicator": batch.batch + 1}
    files |= {"graph_labels": batch.y, "node_labels": batch.x, "edge_labels": batch.edge_label}
    (data := tmp_path / "data").mkdir()
    for kind, values in files.items():
        np.savetxt(data / f"R_{kind}.txt", values, fmt="%d", delimiter=",")
    code = "import sys; from offprints.xgnncert._cli.app import main\ntry: main()\n"
    code += "finally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "motifs", data, "--balance", "--out", tmp_path / "out"]
    subprocess.run(command, capture_output=True, check=True)
    report = json.loads((tmp_path / "out/motif-report.json").read_text())["data"]
    train = [graph for number, graph in enumerate(graphs) if number not in report["held_out"]]
    model = MotifClassifier.fit(train, edge_labels="edge_label", balance=True)
    assert MotifClassifier.load(tmp_path / "out/motifs.json") == model
    explanations = [tuple(map(tuple, graph["edges"])) for graph in report["graphs"]]
    assert any(explanations) and explanations == [model.certify(graph).edges for graph in graphs]


@pytest.mark.parametrize("dtypes", list(itertools.permutations([torch.float32, torch.float64])))
def test_a_type_is_the_same_in_another_dtype(ringed, dtypes):
    """Such as an element's electronegativity, from NumPy for the fit and from torch later."""
    values = torch.tensor([[2.55], [3.04], [3.44]], dtype=torch.float64)
    fitted, given = (
        [Data((g.x.double() @ values).to(dtype), g.edge_index, y=g.y) for g in ringed]
        for dtype in dtypes
    )
    model = MotifClassifier.fit(fitted)
    assert [model.predict(graph) for graph in given] == [0, 1] * 30
    assert model.certify(given[1]) == model.certify(fitted[1])
    with pytest.raises(InputError, match="No node of the graph has features that training saw"):
        model.predict(Data(given[1].x + 1e-3, given[1].edge_index))
    one_is_new = given[1].x.clone()
    one_is_new[-1] = 9
    assert model.predict(Data(one_is_new, given[1].edge_index)) == 1


def test_a_large_sparse_graph_needs_no_memory_for_all_its_pairs(ringed):
    """Those of 4,000 nodes take 128 MB."""
    model, small = MotifClassifier.fit(ringed), ringed[1]
    large = Data(small.x[torch.arange(4000) % small.num_nodes], small.edge_index)
    tracemalloc.start()
    try:
        certificate = model.certify(large)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert certificate == model.certify(small) and certificate.label == 1
    assert peak < 10**7
