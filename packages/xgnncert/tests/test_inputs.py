"""Odd graphs, odd models and wrong calls: each has a defined result or a clear error."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric import nn
from torch_geometric.data import Batch
from torch_geometric.explain import (
    DummyExplainer,
    Explainer,
    Explanation,
    GNNExplainer,
    PGExplainer,
    fidelity,
)

from offprints.xgnncert import (
    CertifiedExplainer,
    EdgeGradient,
    VotingClassifier,
    audit_isolation,
    search_attack,
)

CONFIG = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "probs"}


def test_order_direction_repeats_and_loops_change_nothing(make_explainer, make_graph):
    explainer, graph = make_explainer(base=GNNExplainer(2)), make_graph()
    clean = explainer(graph.x, graph.edge_index)
    for columns in (torch.randperm(24), torch.arange(12, 24), torch.arange(30) % 24):
        edge_index = torch.cat([graph.edge_index[:, columns], torch.tensor([[8], [8]])], dim=1)
        found = explainer(graph.x, edge_index.int())
        assert repr(found.certificate) == repr(clean.certificate)
        assert found.edge_mask.tolist() == [*clean.edge_mask[columns].tolist(), 0]
        assert found.chosen_edges.tolist() == [*clean.chosen_edges[columns].tolist(), False]


@pytest.mark.parametrize("base", [EdgeGradient, partial(GNNExplainer, 2), DummyExplainer])
@pytest.mark.parametrize(("nodes", "edges"), [(1, 0), (2, 0), (2, 1), (5, 0), (5, 2)])
def test_with_fewer_than_k_edges_all_are_chosen(nodes, edges, base, make_explainer, make_graph):
    explainer, graph = make_explainer(base=base()), make_graph(nodes, edges)
    explanation = explainer(graph.x, graph.edge_index)
    certificate = explanation.certificate
    assert explanation.chosen_edges.tolist() == [True] * 2 * edges
    assert len(certificate.edges) == len(certificate.radii) == edges
    assert sum(certificate.class_votes) == 12  # Empty hybrids vote too.
    assert search_attack(explainer, graph.x, graph.edge_index, flips=1, tries=2).violation is None


def test_a_batch_gives_each_graphs_own_shares(device, make_model, make_graph):
    classifier = VotingClassifier(make_model(nn.GraphConv).to(device))
    graphs = [make_graph(*size, seed=size[0]).to(device) for size in ((9, 12), (1, 0), (6, 9))]
    batch = Batch.from_data_list(graphs)
    shares = classifier(batch.x, batch.edge_index, batch.batch)
    assert shares.equal(torch.cat([classifier(graph.x, graph.edge_index) for graph in graphs]))
    for graph, row in zip(graphs, shares, strict=True):
        hybrids = [classifier.hybrid(graph, number) for number in range(70)]
        classes = torch.cat([classifier.model(h.x, h.edge_index) for h in hybrids]).argmax(dim=1)
        assert row.tolist() == pytest.approx((classes.bincount(minlength=3) / 70).tolist())
    assert len(shares.unique()) > 3 and shares.device == batch.x.device


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


class TakesData(Wrapper):
    def forward(self, data):
        return self.inner(data.x, data.edge_index, data.batch)


class TakesOneGraph(Wrapper):
    def forward(self, x, edge_index):
        return self.inner(x, edge_index)[0]


class OneLogit(Wrapper):
    def forward(self, features, edges, batch_index):
        return self.inner(features, edges, batch_index).diff().squeeze()


class LogProbabilities(Wrapper):
    def forward(self, x, edge_index, **kwargs):
        return self.inner(x, edge_index, **kwargs).log_softmax(dim=1)


def sequential(inner):
    return nn.Sequential("x, edge_index, batch", [(inner, "x, edge_index, batch -> x")])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("form", [TakesData, TakesOneGraph, OneLogit, LogProbabilities, sequential])
def test_models_of_other_forms_give_the_same(form, make_explainer, make_model, make_graph):
    model, graph = make_model(classes=2), make_graph()
    usual, other = (make_explainer(m)(graph.x, graph.edge_index) for m in (model, form(model)))
    assert other.edge_mask.equal(usual.edge_mask) and other.edge_mask.dtype == torch.float64
    assert other.prediction.equal(usual.prediction) and other.prediction.shape == (1, 2)


def test_integer_features_and_inputs_of_nodes(make_explainer, make_model, make_graph):
    class Embeds(Wrapper):
        def forward(self, x, edge_index, batch, pos):
            return self.inner(torch.eye(4)[x] + pos, edge_index, batch)

    model, graph, atoms = make_model(), make_graph(), torch.arange(9) % 4
    found = make_explainer(Embeds(model))(atoms, graph.edge_index, pos=graph.x)
    expected = make_explainer(model)(torch.eye(4)[atoms] + graph.x, graph.edge_index)
    assert found.edge_mask.equal(expected.edge_mask)


def test_edge_attributes_reach_one_hybrid_each(make_explainer, make_model, make_graph):
    model = make_model(lambda a, b: nn.GINEConv(torch.nn.Linear(a, b), edge_dim=2))
    explainer, graph, attr = make_explainer(model), make_graph(), torch.randn(12, 2).repeat(2, 1)
    call = partial(explainer, graph.x, graph.edge_index, batch=torch.zeros(9).long())
    assert not call(edge_attr=5 * attr).edge_mask.equal(call(edge_attr=0 * attr).edge_mask)
    assert audit_isolation(explainer, graph.x, graph.edge_index, edge_attr=attr)
    assert search_attack(
        explainer, graph.x, graph.edge_index, flips=1, tries=8, edge_attr=attr
    ).kept
    with pytest.raises(ValueError, match="differs between the directions"):
        call(edge_attr=torch.randn(24, 2))


def test_half_precision(make_explainer, make_model, make_graph):
    graph = make_graph()
    found = make_explainer(make_model().bfloat16())(graph.x.bfloat16(), graph.edge_index)
    assert found.edge_mask.dtype == torch.float32 and len(found.certificate.edges) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_explains_where_gradients_are_off(mode, make_explainer, make_graph):
    explainer, graph = make_explainer(), make_graph()
    with mode():
        found = explainer(graph.x.clone(), graph.edge_index)
    assert found.edge_mask.equal(explainer(graph.x, graph.edge_index).edge_mask)


class Gives(DummyExplainer):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, model, x, edge_index, **_):
        return Explanation(edge_mask=self.make(edge_index.size(1)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda edges: torch.full((edges,), torch.nan), "Gives gave an edge the score NaN"),
        (lambda edges: torch.ones(edges + 1), "a mask of shape"),
        (lambda edges: None, "no `edge_mask`"),
    ],
)
def test_scores_that_cannot_be_ranked_are_refused(make, message, make_explainer, make_graph):
    with pytest.raises(ValueError, match=message):
        make_explainer(base=Gives(make))(make_graph().x, make_graph().edge_index)


@pytest.mark.parametrize("score", [0.0, torch.inf, -torch.inf])
def test_equal_scores_all_get_a_vote(score, make_explainer, make_graph):
    base, graph = Gives(lambda edges: torch.full((edges,), score)), make_graph()
    explanation = make_explainer(base=base, voting={"padding": 1})(graph.x, graph.edge_index)
    assert explanation.edge_mask.unique().tolist() == [explanation.prediction.max()]


def test_an_oversized_graph_is_refused_with_an_estimate(make_model, make_graph):
    no_edges = torch.empty(2, 0).long()
    with pytest.raises(ValueError, match=r"100,000 nodes.* 209,997,900,000 .* GiB.*`max_nodes`"):
        VotingClassifier(make_model())(torch.ones(100_000, 4), no_edges)
    assert VotingClassifier(make_model(), max_nodes=9)(make_graph().x, no_edges).shape == (1, 3)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"x": None}, "`x` is None"),
        ({"x": {"atom": torch.ones(9, 4)}}, "homogeneous"),
        ({"x": torch.ones(0, 4)}, "at least one node"),
        ({"x": torch.full((9, 4), torch.nan)}, "returned NaN"),
        ({"edge_index": torch.tensor([[0], [9]])}, "names node 9"),
        ({"edge_index": torch.tensor([[-1], [3]])}, "names node -1"),
        ({"edge_index": torch.ones(5, 2).long()}, r"shape \(2, edges\)"),
        ({"edge_index": torch.ones(2, 5)}, "Give integers"),
        ({"batch": torch.arange(9)}, "joins two graphs"),
        ({"batch": torch.ones(24, 2)}, "any other input by its name"),
        ({"edge_attr": torch.ones(3)}, "24 rows"),
        ({"size": 1}, "`size` is a int"),
    ],
)
def test_what_is_no_graph_is_refused(wrong, message, make_model, make_graph):
    with pytest.raises(ValueError, match=message):
        VotingClassifier(make_model())(**make_graph().to_dict() | wrong)


class Pools(Wrapper):
    def forward(self, x, edge_index, batch):
        return self.inner(x, edge_index[:, ::2], batch)


class PerNode(Wrapper):
    def forward(self, x, edge_index, batch):
        return self.inner.first(x, edge_index)


class NoMessages(Wrapper):
    def forward(self, x, edge_index, batch):
        return nn.global_mean_pool(x, batch)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (Pools, "explain = False"),
        (PerNode, r"returned shape \(108, 8\)"),
        (NoMessages, "not depend"),
    ],
)
def test_models_that_cannot_be_explained(form, message, make_explainer, make_model, make_graph):
    with pytest.raises(ValueError, match=message):
        make_explainer(form(make_model()))(make_graph().x, make_graph().edge_index)


def test_layers_after_a_pooling_can_be_left_unmasked(make_explainer, make_model, make_graph):
    class TopK(Wrapper):
        def forward(self, x, edge_index, batch):
            x = self.inner.first(x, edge_index)
            x, edge_index, _, batch, *_ = self.inner.norm(x, edge_index, batch=batch)
            return self.inner.head(nn.global_mean_pool(self.inner.second(x, edge_index), batch))

    model, graph = make_model(norm=nn.TopKPooling(8)), make_graph()
    model.second.explain = False
    assert len(make_explainer(TopK(model))(graph.x, graph.edge_index).certificate.edges) == 3


def test_wrong_uses_of_the_explainer_name_the_fix(make_explainer, make_model, make_graph):
    graph, explainer = make_graph(), make_explainer()
    algorithm, pair = explainer.algorithm, Batch.from_data_list([graph, graph])
    bare = Explainer(make_model(), algorithm, "model", CONFIG, edge_mask_type="object")
    learned, asked = make_explainer(base=PGExplainer(1)), make_explainer(kind="phenomenon")
    x, edge_index = graph.x, graph.edge_index
    for call, message in [
        (lambda: bare(x, edge_index, batch=torch.zeros(9).long()), r"VotingClassifier\(model\)"),
        (lambda: explainer(pair.x, pair.edge_index, batch=pair.batch), "holds 2 graphs"),
        (lambda: explainer(x, edge_index, index=1), "`index`"),
        (lambda: asked(x, edge_index, target=torch.tensor([3])), "`target` is 3.* 0 to 2"),
        (lambda: learned(x, edge_index), r"algorithm\.fit"),
        (lambda: algorithm.fit(explainer.model, [graph]), "nothing to fit"),
        (lambda: search_attack(explainer, x, edge_index, flips=1, k=2), "certificate is for 3"),
        (lambda: Explainer(bare.model, algorithm, "model", CONFIG, "object"), "node_mask_type"),
        (lambda: CertifiedExplainer(GNNExplainer, k=2), "Give a PyG algorithm"),
        (lambda: CertifiedExplainer(EdgeGradient(), k=0), "`k` is 0"),
        (lambda: CertifiedExplainer(EdgeGradient(), k=2, vote_share=0), "`vote_share` is 0"),
        (lambda: CertifiedExplainer(EdgeGradient(), k=2, vote_share=True), "`vote_share` is True"),
        (lambda: VotingClassifier(bare.model, padding=True), "`padding` is True"),
        (lambda: CertifiedExplainer(EdgeGradient(), k=2, attacker="paper"), "keeps-explanation"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_another_target_than_the_label_gets_no_certificate(make_explainer, make_graph):
    explainer, graph = make_explainer(kind="phenomenon"), make_graph()
    label = explainer.model(graph.x, graph.edge_index).argmax(dim=1)
    assert explainer(graph.x, graph.edge_index, target=label).certificate.label == label
    with pytest.warns(UserWarning, match="no certificate"):
        assert "certificate" not in explainer(graph.x, graph.edge_index, target=(label + 1) % 3)


def test_pygs_metrics_delete_the_edges_of_a_hard_mask(make_explainer, make_model, make_graph):
    explainer = make_explainer(make_model(nn.GraphConv), voting={"groups": 2, "padding": 0}, k=15)
    graph = make_graph(9, 30)
    explanation = explainer(graph.x, graph.edge_index)
    with pytest.raises(ValueError, match=r"chosen_edges\.float"):
        fidelity(explainer, explanation)
    masks = [explanation.chosen_edges, ~explanation.chosen_edges, torch.zeros(60).bool()]
    shares = [explainer.model(graph.x, graph.edge_index[:, mask]) for mask in masks]
    assert not all(explanation.prediction.equal(share) for share in shares)
    for mask, expected in zip(masks, shares, strict=True):
        found = explainer.get_masked_prediction(graph.x, graph.edge_index, edge_mask=mask.float())
        assert found.equal(expected)


def test_a_model_that_gnnexplainer_has_used_still_has_gradients(
    make_explainer, make_model, make_graph
):
    model, graph = make_model(nn.GATConv), make_graph()
    expected = make_explainer(model)(graph.x, graph.edge_index).edge_mask
    config = CONFIG | {"return_type": "raw"}
    Explainer(model, GNNExplainer(1), "model", config, None, "object")(graph.x, graph.edge_index)
    assert make_explainer(model)(graph.x, graph.edge_index).edge_mask.equal(expected)


def snapshot(model, graph):
    return (
        [
            (m.training, sorted(vars(m)), list(m._parameters), len(m._forward_hooks))
            for m in model.modules()
        ],
        [(p.requires_grad, p.grad) for p in model.parameters()],
        {name: value.tolist() for name, value in [*model.state_dict().items(), *graph]},
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    )


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("base", [EdgeGradient, partial(GNNExplainer, 2), partial(Gives, None)])
def test_model_graph_and_random_state_are_left_alone(
    base, batched, make_explainer, make_model, make_graph
):
    model, graph = make_model(norm=torch.nn.BatchNorm1d(8)), make_graph()
    model.head.eval().requires_grad_(False)
    explainer = make_explainer(model, base(), voting={"batched": batched, "groups": 4})
    before = snapshot(model, graph)
    if isinstance(explainer.algorithm.base, Gives):
        with pytest.raises(TypeError):
            explainer(graph.x, graph.edge_index)
    else:
        explainer(graph.x, graph.edge_index)
    assert snapshot(model, graph) == before
    assert copy.deepcopy(explainer.model).table.equal(explainer.model.table)
