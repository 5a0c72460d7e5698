"""The measures against their definitions, and the probe's manners."""

import copy
import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy import linalg
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as gnn
from torch_geometric.data import Batch

from offprints.graphnormv2 import AddSpectralBasis, probe, smoothness, swap_norms
from offprints.shared.errors import InputError

pytestmark = pytest.mark.usefixtures("float64")
OPERATORS = ["gcn", "adjacency", "mean"]


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_measures_are_their_definitions(zoo, slow, operator):
    graph = zoo.karate()
    x, matrix = graph.x.numpy(), slow.operator(graph, operator)
    x[:, 2] = x[:, 0] - x[:, 1]
    values, vectors = np.linalg.eig(matrix)
    v = vectors[:, values.real.argmax()].real
    mu, adjacency = ((x - np.outer(v, v) @ x) ** 2).sum(), slow.operator(graph, "adjacency")
    laplacian = np.eye(34) - matrix if operator == "gcn" else np.diag(adjacency.sum(1)) - adjacency
    expected = mu, mu / (x**2).sum(), 2, np.trace(x.T @ laplacian @ x)
    assert astuple(smoothness(graph.x, graph, operator=operator)) == pytest.approx(expected)


def test_the_whole_dominant_eigenspace_of_a_disconnected_graph_is_smooth(zoo, slow):
    graph = zoo.union(zoo.karate(), zoo.star(5), zoo.path(1))
    space = linalg.null_space(np.eye(40) - slow.operator(graph))
    found = smoothness(torch.tensor(space) @ torch.randn(3, 5), graph)
    assert astuple(found) == pytest.approx((0, 0, 3, 0), abs=1e-20)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_batch_gives_the_mean_over_its_graphs(zoo, operator):
    graphs = zoo.awkward()
    data = Batch.from_data_list([zoo.of(0, []), *graphs])
    expected = np.mean([astuple(smoothness(g.x, g, operator=operator)) for g in graphs], axis=0)
    assert astuple(smoothness(data.x, data, operator=operator)) == pytest.approx(expected)


def test_shrinking_lowers_mu_but_not_its_share(zoo):
    graph = zoo.karate()
    whole, tenth, tiny, zero = (smoothness(s * graph.x, graph) for s in (1, 0.1, 1e-250, 0))
    assert tenth.mu == pytest.approx(whole.mu / 100)
    assert (tiny.share, tiny.rank) == pytest.approx((whole.share, 3))
    assert astuple(zero) == (0, 0, 0, 0)


def test_rounding_does_not_count_as_rank(zoo):
    graph, x = zoo.karate(), torch.randn(34, 1) @ torch.randn(1, 8)
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        assert smoothness(x.to(dtype), graph).rank == 1


def test_a_probe_measures_each_message_passing_layer(zoo, device):
    graph, model = zoo.karate().to(device), gnn.GCN(3, 8, 2, dropout=0.5).to(device)
    graph.edge_weight = 1.0 + graph.edge_index.sum(0)
    first = model.convs[0](graph.x, graph.edge_index, graph.edge_weight)
    second = model.convs[1](first.relu(), graph.edge_index, graph.edge_weight)
    found = probe(model, graph)
    assert found.layers == ("convs.0", "convs.1")
    for measure, x in zip(found.measures, (first, second), strict=True):
        assert astuple(measure) == pytest.approx(astuple(smoothness(x, graph)))
    assert repr(found).splitlines()[2].startswith(f"convs.1{found.measures[1].mu:10.2e}")


def test_layers_are_chosen_by_name_module_or_class_and_each_call_counts(zoo):
    data = Batch.from_data_list(AddSpectralBasis().apply_all([zoo.karate(), zoo.tree(9)]))
    model = swap_norms(gnn.GCN(3, 8, 3))
    found = probe(model, data, layers=["norms.1", model.convs[0], nn.ReLU])
    assert found.layers == ("convs.0", "act", "norms.1", "act#2")
    assert found.measures[2].share > 0.9


def test_models_may_take_data_or_need_a_batch_or_a_call_of_their_own(zoo):
    class Whole(gnn.GCN):
        def forward(self, graph):
            return super().forward(graph.x, graph.edge_index)

    class Pooled(gnn.GCN):
        def forward(self, x, edge_index, batch):
            return super().forward(x, edge_index).sum(0) / len(batch)

    class Odd(gnn.GCN):
        def forward(self, features, links):
            return super().forward(features, links)

    graph, plain = zoo.karate(), gnn.GCN(3, 4, 2)
    *models, odd = (kind(3, 4, 2) for kind in (Whole, Pooled, Odd))
    for model in (*models, odd):
        model.load_state_dict(plain.state_dict())
    expected = probe(plain, graph)
    assert [probe(model, graph) for model in models] == [expected] * 2
    assert probe(odd, graph, call=lambda: odd(graph.x, graph.edge_index)) == expected
    with pytest.raises(InputError, match=r"takes features.*call="):
        probe(odd, graph)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(zoo, fails):
    graph, model = zoo.karate(), gnn.GCN(3, 4, 3, norm="batch_norm", cached=True)
    model.convs[1].eval()
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]

    def call():
        model(graph.x + torch.randn(3), graph.edge_index)
        assert not fails

    try:
        probe(model, graph, call=call, batch_statistics=True)
    except AssertionError:
        assert fails
    assert_close(model.state_dict(), state)
    assert [module.training for module in model.modules()] == modes
    assert model.norms[0].module.track_running_stats
    assert not any(conv._forward_hooks or conv._cached_edge_index for conv in model.convs)
    assert torch.equal(stream, torch.get_rng_state())


def test_an_untrained_batch_norm_normalises_only_with_batch_statistics(zoo):
    graph, model = zoo.karate(), gnn.GCN(3, 4, 2, norm="batch_norm")
    graph.x += 10
    stale, fresh = (
        probe(model, graph, layers=["norms.0"], batch_statistics=flag) for flag in (False, True)
    )
    assert stale.measures[0].share < 0.1 and fresh.measures[0].share > 0.1


def test_nan_is_named(zoo, caplog, tmp_path):
    graph, model = zoo.karate(), gnn.GCN(3, 4, 3)
    model.convs[1].bias.data[0] = torch.nan
    found = probe(model, graph)
    assert [math.isnan(measure.rank) for measure in found.measures] == [False, True, True]
    assert "convs.1 holds NaN" in caplog.text
    found.draw(tmp_path / "probe.png")
    assert (tmp_path / "probe.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_name_their_fix(zoo):
    graph, model = zoo.path(4), gnn.GCN(3, 4, 2)
    directed = graph.clone().update({"edge_index": graph.edge_index[:, :1]})
    mistakes = {
        "no layer 'conv1'.*convs.0": lambda: probe(model, graph, layers=["conv1"]),
        "called none": lambda: probe(model, graph, layers=["convs"]),
        "lazy": lambda: probe(gnn.GCN(-1, 4, 2), graph),
        "symmetrize=True": lambda: probe(model, directed),
        "no nodes": lambda: probe(model, zoo.of(0, [])),
        "before any pooling": lambda: smoothness(graph.x[:1], graph),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
    assert len(probe(model, directed, symmetrize=True).layers) == 2


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.SGConv(3, 3, K=400, bias=False)

    def forward(self, x, edge_index):
        self.kept = edge_index
        return self.conv(x.relu_(), edge_index)


def test_weights_count_only_for_a_model_that_gets_them_and_nothing_is_changed(zoo):
    graph, model = zoo.karate(), Careless()
    graph.edge_weight, x = 1.0 + graph.edge_index.prod(0) % 5, graph.x.clone()
    assert probe(model, graph, layers=model.conv).measures[0].share < 1e-20
    assert torch.equal(graph.x, x) and not hasattr(model, "kept")
    (u, v), found = graph.edge_index, smoothness(x, graph, operator="adjacency")
    energy = (graph.edge_weight * (x[u] - x[v]).square().sum(1)).sum() / 2
    assert found.energy == pytest.approx(energy.item())
