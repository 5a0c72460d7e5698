"""No votes and no certificate where the proof's premises fail."""

import json

import networkx as nx
import pytest
import torch
from safetensors.torch import load, save
from torch_geometric import nn, transforms
from torch_geometric.data import Data
from torch_geometric.utils import degree, from_networkx, to_dense_adj

from offprints.xgnncert import (
    Certificate,
    MotifClassifier,
    VotingClassifier,
    search_attack,
    train_on_hybrids,
)
from offprints.xgnncert._cli.app import main
from testkit.commands import invoke


class EdgeCount(torch.nn.Module):
    """Class 1 if there are more than `most` edges."""

    def __init__(self, most=25):
        super().__init__()
        self.layer, self.most = nn.SimpleConv(), most

    def forward(self, x, edge_index, batch):
        degrees = self.layer(torch.ones(len(x), 1), edge_index)
        return nn.global_add_pool(degrees, batch) / 2 - self.most


def as_data(graph, x=None):
    x = torch.ones(len(graph), 1) if x is None else x
    return Data(x, from_networkx(nx.Graph(graph)).edge_index, y=torch.tensor([0]))


def appended(measure):
    def transform(data):
        values = measure(nx.Graph(data.edge_index.T.tolist()))
        column = torch.tensor([[round(float(values[n]), 5)] for n in range(data.num_nodes)])
        return Data(torch.hstack([data.x, column]), data.edge_index)

    return transform


def standardised_log_degree(graph):
    return {node: (torch.tensor(count + 1.0).log() - 1.3) / 0.4 for node, count in graph.degree}


def mixed(mix):
    def transform(data):
        adjacency = to_dense_adj(data.edge_index)[0]
        return Data(mix(data.x, adjacency.sum(1, keepdim=True), adjacency), data.edge_index)

    return transform


DERIVED = {
    "projected": mixed(lambda x, d, _: torch.hstack([x, d]) @ torch.randn(4, 32)),
    "one-hot times degree": mixed(lambda x, d, _: torch.eye(3)[x.argmax(1)] * d),
    "neighbours' sum": mixed(lambda x, _, a: torch.hstack([x, a @ x])),
    "neighbours' mean": mixed(lambda x, d, a: torch.hstack([x, a @ x / d])),
    "adjacency": mixed(lambda x, _, a: torch.hstack([x, a])),
    "one-hot degree": transforms.OneHotDegree(30),
    "degree profile": transforms.LocalDegreeProfile(),
    "random walks": transforms.AddRandomWalkPE(4, attr_name=None),
    "eigenvectors": transforms.AddLaplacianEigenvectorPE(2, attr_name=None, is_undirected=True),
    "log degree": appended(standardised_log_degree),
    "clustering": appended(nx.clustering),
    "triangles": appended(nx.triangles),
    "PageRank": appended(nx.pagerank),
    "betweenness": appended(nx.betweenness_centrality),
    "closeness": appended(nx.closeness_centrality),
    "harmonic centrality": appended(nx.harmonic_centrality),
    "eigenvector centrality": appended(nx.eigenvector_centrality),
    "root of betweenness": appended(
        lambda graph: {n: value**0.5 for n, value in nx.betweenness_centrality(graph).items()}
    ),
    "binned closeness": appended(
        lambda graph: {n: int(20 * value) for n, value in nx.closeness_centrality(graph).items()}
    ),
    "number of edges": appended(lambda graph: dict.fromkeys(graph, graph.size())),
    "density": appended(lambda graph: dict.fromkeys(graph, nx.density(graph))),
}


@pytest.mark.parametrize("name", DERIVED)
def test_features_from_the_edges_are_refused(name, make_explainer):
    plain = as_data(nx.powerlaw_cluster_graph(24, 2, 0.6, seed=1), torch.randn(24, 3))
    graph, explainer = DERIVED[name](plain), make_explainer(EdgeCount())
    assert explainer(plain.x, plain.edge_index).certificate
    for call in (explainer, explainer.model.class_votes):
        with pytest.raises(ValueError, match=r"A node feature follows from.*fixed_features"):
            call(graph.x, graph.edge_index)
    explainer.model.fixed_features = True
    assert explainer(graph.x, graph.edge_index).certificate


def test_a_further_node_input_is_examined_too():
    class WithInput(EdgeCount):
        def forward(self, x, edge_index, batch, pe):
            return super().forward(x, edge_index, batch)

    graph = as_data(nx.path_graph(8))
    with pytest.raises(ValueError, match="follows from the degrees"):
        VotingClassifier(WithInput()).class_votes(
            graph.x, graph.edge_index, pe=degree(graph.edge_index[0])
        )


def test_a_mixture_wider_than_any_graph_shows_in_the_data_set(make_model):
    projection = torch.randn(17, 17)
    project = mixed(lambda x, d, _: torch.hstack([x, d.log1p()]) @ projection)
    shapes = [nx.connected_watts_strogatz_graph(8, 4, 0.5, seed=seed) for seed in range(9)]
    graphs = [project(as_data(shape, torch.randn(8, 16))).update({"y": 0}) for shape in shapes]
    with pytest.raises(ValueError, match="follows from the degrees"):
        train_on_hybrids(VotingClassifier(make_model()), graphs)


@pytest.mark.parametrize(
    "measure",
    [
        lambda graph, u, v: (graph.degree[u] * graph.degree[v]) ** -0.5,
        lambda graph, u, v: len(graph[u].keys() & graph[v]) / len(graph[u].keys() | graph[v]),
        lambda graph, u, v: nx.edge_betweenness_centrality(graph)[min(u, v), max(u, v)],
    ],
    ids=["GCN weights", "Jaccard", "betweenness"],
)
def test_edge_inputs_from_the_edges_are_refused(measure):
    class WithInput(EdgeCount):
        def forward(self, x, edge_index, batch, edge_attr):
            return super().forward(x, edge_index, batch)

    graph = as_data(shape := nx.powerlaw_cluster_graph(24, 2, 0.6, seed=1))
    voter = VotingClassifier(WithInput(), groups=6, trained_on_hybrids=True)
    lengths = torch.randn(24)[graph.edge_index].diff(dim=0).abs().T
    assert voter.class_votes(graph.x, graph.edge_index, edge_attr=lengths).sum() == 6
    derived = torch.tensor([[measure(shape, *ends)] for ends in graph.edge_index.T.tolist()])
    with pytest.raises(ValueError, match="An edge input follows from"):
        voter.class_votes(graph.x, graph.edge_index, edge_attr=torch.hstack([lengths, derived]))


@pytest.mark.parametrize(
    ("measure", "cause"),
    [
        (nx.core_number, "the core numbers"),
        (lambda graph: dict.fromkeys(graph, (graph.size() - 20) ** 3 / 7), "the number of edges"),
    ],
)
def test_coarse_statistics_show_in_the_data_set(make_model, measure, cause):
    shapes = [nx.gnm_random_graph(12, 14 + seed, seed=seed) for seed in range(20)]
    graphs = [as_data(shape, torch.randn(12, 3)) for shape in shapes]
    train_on_hybrids(
        VotingClassifier(make_model(), groups=4),
        [graph.clone().update({"x": torch.randn(12, 4)}) for graph in graphs],
        epochs=1,
    )
    for graph, shape in zip(graphs, shapes, strict=True):
        values = measure(shape)
        graph.x = torch.hstack([graph.x, torch.tensor([[values[node]] for node in range(12)])])
    with pytest.raises(ValueError, match=f"follows from {cause}"):
        train_on_hybrids(VotingClassifier(make_model()), graphs)


def test_motifs_refuse_edge_types_from_the_degrees():
    graphs = [as_data(nx.gnm_random_graph(8, 10, seed=seed)) for seed in range(10)]
    for number, graph in enumerate(graphs):
        graph.y[0] = number % 2
        graph.edge_type = degree(graph.edge_index[0])[graph.edge_index].sum(0) > 5
    with pytest.raises(ValueError, match="An edge input follows from the degrees"):
        MotifClassifier.fit(graphs, edge_labels="edge_type")


def test_positions_are_not_taken_for_a_mixture():
    tree, voter = nx.balanced_tree(2, 3), VotingClassifier(EdgeCount(), trained_on_hybrids=True)
    elements = torch.eye(4)[[2 * (count == 1) for _, count in tree.degree]]
    tree.add_edge(0, 15)  # Now the two elements give every degree away.
    elements = torch.vstack([elements, elements[-1:]])
    molecule = as_data(tree, torch.hstack([elements, torch.randn(16, 3)]))
    chain = as_data(nx.path_graph(200), torch.arange(200.0)[:, None])
    for graph in (molecule, chain):
        assert voter.class_votes(graph.x, graph.edge_index).sum() == 70


def test_sparse_features_are_not_refused_for_matching_on_a_few_nodes():
    shape, x = nx.disjoint_union(nx.path_graph(6), nx.empty_graph(3)), torch.zeros(9, 3)
    x[6:, 0] = torch.tensor([0.2, 0.5, 0.9])  # On the isolated nodes.
    x[[1, 3], 1], x[[0, 2, 4], 2] = torch.tensor([1.0, 2]), torch.tensor([1.0, 3, 2])
    graph, voter = as_data(shape, x), VotingClassifier(EdgeCount(), trained_on_hybrids=True)
    assert voter.class_votes(graph.x, graph.edge_index).sum() == 70


def test_regular_graphs_give_their_degrees_away_together(make_model):
    graphs = [
        as_data(nx.random_regular_graph(d, 8, seed=0), torch.eye(4)[[d - 2] * 8]) for d in (2, 3, 4)
    ]
    with pytest.raises(ValueError, match="follows from the degrees"):
        train_on_hybrids(VotingClassifier(make_model()), graphs)


def test_a_molecule_whose_leaves_are_its_oxygens_is_not_refused(make_explainer):
    tree = nx.balanced_tree(2, 3)
    graph = as_data(tree, torch.eye(4)[[2 * (count == 1) for _, count in tree.degree]])
    assert make_explainer()(graph.x, graph.edge_index).certificate


def write_rings(folder, *, by_degree):
    """Rings of eight, of which every second has a chord."""
    graphs = [nx.cycle_graph(8) for _ in range(20)]
    for graph in graphs[1::2]:
        graph.add_edge(0, 4)
    union = nx.disjoint_union_all(graphs)
    files = {
        "A": [f"{u + 1}, {v + 1}" for u, v in union.to_directed().edges],
        "graph_indicator": [node // 8 + 1 for node in union],
        "graph_labels": [0, 1] * 10,
        "node_labels": [count if by_degree else 2 + node % 2 for node, count in union.degree],
    }
    folder.mkdir()
    for kind, lines in files.items():
        (folder / f"G_{kind}.txt").write_text("".join(f"{line}\n" for line in lines))
    return folder


def test_the_commands_refuse_degrees_unless_vouched_for(tmp_path):
    degrees = write_rings(tmp_path / "degrees", by_degree=True)
    colours = write_rings(tmp_path / "colours", by_degree=False)
    train = "--epochs", 1, "--groups", 6, "--out", tmp_path / "model", "--overwrite"
    explain = "explain", degrees, "--model", tmp_path / "model", "--k", 2, "--graphs", 0
    invoke(main, "train", degrees, *train).assert_refused("the degrees", "--fixed-features")
    assert invoke(main, "train", colours, *train).code == 0
    invoke(main, *explain).assert_refused("the degrees")  # Graph 0 alone would not show it.
    assert invoke(main, "train", degrees, *train, "--fixed-features").code == 0
    assert invoke(main, *explain).code == 0


def test_a_model_that_leaks_hands_out_no_votes_even_if_it_began_as_zero(make_model, make_graph):
    model, graph = make_model(norm=nn.GraphNorm(8)), make_graph()
    voter = VotingClassifier(model, trained_on_hybrids=True)
    torch.nn.init.zeros_(model.head.weight)
    assert voter.class_votes(graph.x, graph.edge_index).sum() == 70
    torch.nn.init.normal_(model.head.weight)
    for call in (voter, voter.class_votes):
        with pytest.raises(ValueError, match="not isolated"):
            call(graph.x, graph.edge_index)


@pytest.mark.parametrize("kind", ["model", "phenomenon"])
def test_votes_against_an_untrained_model_are_refused(kind, make_explainer):
    path, voting = as_data(nx.path_graph(20)), {"groups": 70, "trained_on_hybrids": False}
    target = {"target": torch.tensor([1])} if kind == "phenomenon" else {}
    with pytest.raises(ValueError, match=r"class 1, but the model itself predicts 0.*train_on_hyb"):
        make_explainer(EdgeCount(), kind=kind, voting=voting)(path.x, path.edge_index, **target)


def test_looking_at_a_hybrid_is_no_training():
    path, voter = as_data(nx.path_graph(20)), VotingClassifier(EdgeCount())
    voter.hybrid(path, 0)
    with pytest.raises(ValueError, match="has not been trained on hybrids"):
        voter.class_votes(path.x, path.edge_index)


def test_an_attack_goes_on_where_the_model_itself_would_change(make_explainer):
    path = as_data(nx.path_graph(20))
    explainer = make_explainer(EdgeCount(18.5), voting={"trained_on_hybrids": False})
    attack = search_attack(explainer, path.x, path.edge_index, flips=1, tries=4)
    assert attack.tried == 4 and attack.violation is None
    assert not explainer.model.trained_on_hybrids


@pytest.mark.parametrize("hybrids", [0, 1])
def test_a_state_dict_says_whether_hybrids_were_trained_on(hybrids, make_model, make_graph):
    voter, loaded, graph = *(VotingClassifier(make_model()) for _ in range(2)), make_graph()
    graph.y = torch.tensor([0])
    train_on_hybrids(voter, [graph], epochs=1, hybrids=hybrids)
    loaded.load_state_dict(load(save(voter.state_dict())))
    assert loaded.trained_on_hybrids == bool(hybrids)


@pytest.mark.parametrize(("most", "survives"), [(0.5, False), (-1, True)])
def test_a_certificate_says_whether_its_label_needs_any_edge(
    most, survives, make_explainer, make_graph, tmp_path
):
    explainer = make_explainer(EdgeCount(most), voting={"groups": 3, "padding": 0})
    graph, path = make_graph(9, 20), tmp_path / "certificate.json"
    explainer(graph.x, graph.edge_index).certificate.save(path)
    assert Certificate.load(path).survives_without_edges is survives
    assert ("label survives deleting" in invoke(main, "verify", path).out) == survives
    stored = json.loads(path.read_text()) | {"version": 1}
    del stored["data"]["survives_without_edges"]
    path.write_text(json.dumps(stored))
    assert Certificate.load(path).survives_without_edges is None


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x, edge_attr, edge_index, batch: s.run(x, edge_index, edge_attr, batch),
        lambda s, batch, edge_index, edge_attr, x: s.run(x, edge_index, edge_attr, batch),
        lambda s, edge_index, h, /, batch_id, edge_attr: s.run(h, edge_index, edge_attr, batch_id),
        lambda s, edge_attr, h, edges, batch=None: s.run(h, edges, edge_attr, batch),
        lambda s, edges, h, edge_attr, batch: s.run(h, edges, edge_attr, batch),
        lambda s, *, edge_attr, edge_index, x, batch: s.run(x, edge_index, edge_attr, batch),
        lambda s, x, pos=None, edge_index=None, **named: s.run(x, edge_index, **named),
        lambda s, *args, **named: s.run(*args, **named),
        lambda s, data: s.run(data.x, data.edge_index, data.edge_attr, data.batch),
    ],
    ids=range(9),
)
def test_any_order_of_arguments_gives_the_same_votes(forward, make_explainer, make_graph):
    class Usual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.GINEConv(torch.nn.Linear(4, 3), edge_dim=1)

        def run(self, x, edge_index, edge_attr, batch):
            return nn.global_add_pool(self.layer(x, edge_index, edge_attr), batch)

        forward = run

    graph, other = make_graph(), type("Other", (Usual,), {"forward": forward})
    expected, found = (
        make_explainer(kind())(graph.x, graph.edge_index, edge_attr=torch.ones(24, 1)).edge_mask
        for kind in (Usual, other)
    )
    assert expected.any() and found.equal(expected)
