"""Each fast path against a loop over hybrids through PyG's own `Explainer`."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric import nn
from torch_geometric.explain import (
    AttentionExplainer,
    DummyExplainer,
    Explainer,
    GNNExplainer,
    PGExplainer,
)

from offprints.xgnncert import EdgeGradient, pair_group
from offprints.xgnncert._adapters import dense as dense_module
from offprints.xgnncert._adapters import edge_scores as edge_scores_module
from offprints.xgnncert._adapters.graph import Graph
from offprints.xgnncert._adapters.seeds import derived_seed
from offprints.xgnncert._method import ensemble as ensemble_module
from offprints.xgnncert._method.poll import take_poll

pytestmark = pytest.mark.usefixtures("float64")
LOGITS = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}


def gin(before, after, **options):
    return nn.GINConv(torch.nn.Linear(before, after), **options)


def biased_gcn(before, after):
    layer = nn.GCNConv(before, after)
    torch.nn.init.normal_(layer.bias, std=0.1)
    return layer


class Doubled(nn.GCNConv):
    def message(self, x_j, edge_weight):
        return 2 * edge_weight.view(-1, 1) * x_j


def doubled(before, after):
    nn.GCNConv(1, 1)  # PyG generates code for a class when first built, which subclasses inherit.
    return Doubled(before, after)


def hooked(before, after):
    layer = nn.GCNConv(before, after)
    layer.register_message_forward_hook(lambda _layer, _inputs, message: message.square())
    return layer


DENSE = {
    "gcn": biased_gcn,
    "gcn without bias": partial(nn.GCNConv, bias=False),
    "gin": partial(gin, eps=0.3),
    "sage": nn.SAGEConv,
    "sage, normalised": partial(nn.SAGEConv, aggr="sum", normalize=True, root_weight=False),
    "graph": nn.GraphConv,
    "graph, mean": partial(nn.GraphConv, aggr="mean"),
}
STOCK = {
    "gat": nn.GATConv,
    "gcn, improved": partial(nn.GCNConv, improved=True),
    "gcn without loops": partial(nn.GCNConv, add_self_loops=False),
    "gcn, mean": partial(nn.GCNConv, aggr="mean"),
    "gcn, reversed": partial(nn.GCNConv, flow="target_to_source"),
    "sage, max": partial(nn.SAGEConv, aggr="max"),
    "sage, projected": partial(nn.SAGEConv, project=True),
    "subclass": doubled,
    "hooked": hooked,
}


def hybrids_by_hand(classifier, graph):
    """The sorted directed edges of each hybrid."""
    edges, table = set(map(tuple, graph.edge_index.T.tolist())), classifier.table
    group = partial(pair_group, num_nodes=graph.num_nodes, groups=classifier.groups)
    pairs = list(itertools.permutations(range(graph.num_nodes), 2))
    return [
        [pair for pair in pairs if table[i, group(*pair)] or (group(*pair) == i and pair in edges)]
        for i in range(classifier.groups)
    ]


def loop(explainer, graph, kind="phenomenon"):
    """The label, and the score of each pair in each hybrid that agrees with it."""
    model, lists = explainer.model.model, hybrids_by_hand(explainer.model, graph)
    plain = Explainer(model, explainer.algorithm.base, kind, LOGITS, edge_mask_type="object")
    hybrids = [torch.tensor(edges, device=graph.x.device).T for edges in lists]
    classes = [int(plain.get_prediction(graph.x, hybrid).argmax()) for hybrid in hybrids]
    label, scores = max(sorted(set(classes)), key=classes.count), {}
    target = torch.tensor([label], device=graph.x.device) if kind == "phenomenon" else None
    for i in (i for i, found in enumerate(classes) if found == label):
        torch.manual_seed(derived_seed(explainer.algorithm.seed, i))
        mask = plain(graph.x, hybrids[i], target=target).edge_mask.tolist()
        mask = dict(zip(lists[i], mask, strict=True))
        scores[i] = {(u, v): (mask[u, v] + mask[v, u]) / 2 for u, v in mask if u < v}
    return label, scores


def assert_same_as_loop(explainer, graph, kind="phenomenon"):
    explanation = explainer(graph.x, graph.edge_index)
    source = Graph.of(graph.x, graph.edge_index, {})
    poll = take_poll(explainer.model, source, explainer.algorithm._scoring())
    label, scores = loop(explainer, graph, kind)
    pairs = list(itertools.combinations(range(graph.num_nodes), 2))
    expected = [[scores.get(i, {}).get(pair, 0) for pair in pairs] for i in range(12)]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(poll.scores, expected, rtol=1e-7, atol=1e-12)

    votes = dict.fromkeys(pairs, 0)
    for held in scores.values():
        last = sorted(held.values())[-max(1, math.floor(0.3 * len(held)))]
        for pair in held:
            votes[pair] += held[pair] >= last
    columns = [(min(pair), max(pair)) for pair in graph.edge_index.T.tolist()]
    best = sorted(set(columns), key=lambda pair: (-votes[pair], pair))[:3]
    assert explanation.target.item() == explanation.certificate.label == label
    assert explanation.edge_mask.tolist() == pytest.approx([votes[pair] / 12 for pair in columns])
    assert explanation.chosen_edges.tolist() == [pair in best for pair in columns]
    assert list(explanation.certificate.edges) == best


@pytest.mark.parametrize("layer", DENSE | STOCK)
def test_gradients_of_all_hybrids_at_once(layer, device, make_explainer, make_model, make_graph):
    model = make_model((DENSE | STOCK)[layer]).to(device)
    assert dense_module._has_dense_version(model.first) == (layer in DENSE)
    assert_same_as_loop(make_explainer(model), make_graph().to(device))


def test_dense_layers_pass_no_messages(make_explainer, make_graph, monkeypatch):
    explainer, graph = make_explainer(), make_graph()
    expected = explainer(graph.x, graph.edge_index).edge_mask
    monkeypatch.delattr(nn.GCNConv, "forward")
    assert explainer(graph.x, graph.edge_index).edge_mask.equal(expected)


@pytest.mark.parametrize("layer", ["gcn", "gat"])
@pytest.mark.parametrize("options", [{}, {"edge_reduction": "mean", "edge_size": 2, "edge_ent": 3}])
def test_batched_gnnexplainer_is_pygs(
    layer, options, device, make_explainer, make_model, make_graph
):
    model, base = make_model((DENSE | STOCK)[layer]), GNNExplainer(6, lr=0.2, **options)
    assert_same_as_loop(make_explainer(model.to(device), base, seed=5), make_graph().to(device))


def test_gnnexplainer_zeroes_edges_without_a_gradient_as_pygs_does(make_explainer, make_graph):
    class FirstNode(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GCNConv(4, 2)

        def forward(self, x, edge_index, batch=None):
            return self.layer(x, edge_index)[::9]

    assert_same_as_loop(make_explainer(FirstNode(), GNNExplainer(4)), make_graph())


@pytest.mark.parametrize("layer", ["gcn", "gat"])
def test_batched_pgexplainer_is_pygs(
    layer, device, make_explainer, make_model, make_graph, monkeypatch
):
    monkeypatch.setattr(edge_scores_module, "_EDGES_AT_ONCE", 100)
    explainer = make_explainer(make_model((DENSE | STOCK)[layer]).to(device), PGExplainer(2))
    explainer.algorithm.fit(explainer.model, [make_graph(seed=seed) for seed in range(1, 5)])
    assert_same_as_loop(explainer, make_graph().to(device))


def test_any_other_algorithm_runs_on_each_hybrid(device, make_explainer, make_model, make_graph):
    graph = make_graph().to(device)
    assert_same_as_loop(make_explainer(make_model().to(device), DummyExplainer()), graph)
    attention = make_explainer(make_model(nn.GATConv).to(device), AttentionExplainer())
    assert_same_as_loop(attention, graph, kind="model")


@pytest.mark.parametrize("base", [EdgeGradient, partial(GNNExplainer, 2)])
def test_unbatched_and_chunked_hybrids(base, make_explainer, make_graph, monkeypatch):
    assert_same_as_loop(make_explainer(base=base(), voting={"batched": False}), make_graph())
    monkeypatch.setattr(ensemble_module, "_ENTRIES_AT_ONCE", 5 * 9**2)
    assert_same_as_loop(make_explainer(base=base()), make_graph())


def test_a_layer_given_other_edges_runs_as_pyg_wrote_it(make_explainer, make_model, make_graph):
    class Weighted(type(make_model())):
        def forward(self, x, edge_index, batch=None):
            weight = (x[edge_index[0]] - x[edge_index[1]]).norm(dim=1)
            x = self.first(x, edge_index, weight).tanh()
            return self.head(nn.global_mean_pool(self.second(x, edge_index.flip(0)).tanh(), batch))

    assert_same_as_loop(make_explainer(Weighted(nn.GCNConv, 3, None)), make_graph())


def test_hybrids_that_disagree_do_not_vote(make_explainer, make_model, make_graph):
    model, graph = make_model(classes=2), make_graph()
    explainer = make_explainer(model)
    lists = hybrids_by_hand(explainer.model, graph)
    leads = sorted(model(graph.x, torch.tensor(edges).T).diff().item() for edges in lists)
    model.head.bias.data[1] -= (leads[3] + leads[4]) / 2
    assert explainer(graph.x, graph.edge_index).certificate.class_votes == (4, 8)
    assert_same_as_loop(explainer, graph)


@pytest.mark.parametrize(
    ("classes", "mode", "returns", "finish"),
    [
        (3, "multiclass_classification", "raw", lambda z: z),
        (3, "multiclass_classification", "probs", lambda z: z.softmax(-1)),
        (3, "multiclass_classification", "log_probs", lambda z: z.log_softmax(-1)),
        (1, "binary_classification", "raw", lambda z: z),
        (1, "binary_classification", "probs", lambda z: z.sigmoid()),
    ],
)
def test_edge_gradient_is_the_slope_of_the_log_odds(
    classes, mode, returns, finish, make_model, make_graph
):
    model, graph = make_model(nn.GraphConv, classes), make_graph()

    def log_odds(weight):  # A GraphConv's weights scale its messages just as a mask does.
        logits = model(graph.x, graph.edge_index, edge_weight=weight)[0]
        return (logits.softmax(0)[0] if classes > 1 else 1 - logits.sigmoid()).logit().item()

    steps = 1e-6 * torch.eye(graph.num_edges)
    slopes = [(log_odds(1 + step) - log_odds(1 - step)) / 2e-6 for step in steps]
    model.register_forward_hook(lambda _model, _inputs, logits: finish(logits))
    config = {"mode": mode, "task_level": "graph", "return_type": returns}
    explainer = Explainer(model, EdgeGradient(), "phenomenon", config, edge_mask_type="object")
    found = explainer(graph.x, graph.edge_index, target=torch.tensor([0]), index=0).edge_mask
    assert found.tolist() == pytest.approx(slopes, abs=1e-7)
