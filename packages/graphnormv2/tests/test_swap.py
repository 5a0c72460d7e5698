"""Putting the layer into stock, trained and home-made models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as gnn
from torch_geometric.data import Batch

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, supply_basis, swap_norms
from offprints.shared.errors import InputError

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def graphs(zoo):
    return AddSpectralBasis().apply_all([zoo.tree(7), zoo.star(5), zoo.random(9, 14)])


@pytest.fixture
def data(graphs):
    return Batch.from_data_list(graphs)


def run(model, data):
    return model(data.x, data.edge_index, batch=data.batch, basis=data.basis)


def layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, GraphNormV2)]


class Deep(nn.Module):
    """`DeepGCNLayer` calls its norm with the features alone, and the head's rows are graphs."""

    def __init__(self, norm):
        super().__init__()
        self.body = gnn.DeepGCNLayer(gnn.GCNConv(3, 3), norm, nn.Tanh())
        self.head = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2))

    def forward(self, data):
        return self.head(gnn.global_max_pool(self.body(data.x, data.edge_index), data.batch))


@pytest.mark.parametrize("stock", [gnn.GCN, gnn.GIN, gnn.GAT, gnn.GraphSAGE])
@pytest.mark.parametrize("norm", [None, "batch_norm", "pair_norm"])
def test_stock_models_train_and_keep_graphs_apart(graphs, data, scrambled, device, stock, norm):
    model = scrambled(swap_norms(stock(3, 4, 3, out_channels=2, norm=norm).to(device)))
    assert {"norms.0", "norms.1"} <= set(layers(model)) and "norms.2" not in layers(model)
    y = run(model, data.to(device))
    assert_close(y, torch.cat([run(model, graph.to(device)) for graph in graphs]))
    y.pow(2).sum().backward()
    assert all(model.get_submodule(name).tau.grad.any() for name in layers(model))


def test_jumping_knowledge_has_a_last_norm():
    assert layers(swap_norms(gnn.GCN(3, 4, 2, jk="cat"))) == ["norms.0", "norms.1"]


def test_a_trained_graphnorm_keeps_its_outputs(data, scrambled, caplog):
    model = scrambled(gnn.GCN(3, 4, 3, norm="graph_norm", norm_kwargs={"eps": 0.1})).eval()
    for norm in model.norms[:2]:
        norm.mean_scale.data.abs_()
    model.norms[0].weight.requires_grad_(False)
    expected = model(data.x, data.edge_index, batch=data.batch)
    assert_close(run(swap_norms(model), data), expected)
    assert not (model.norms[0].training or model.norms[0].weight.requires_grad or caplog.text)


def test_what_cannot_be_kept_gets_a_warning(graphs, scrambled, caplog):
    graph, model = graphs[0], scrambled(gnn.GCN(3, 4, 2, norm="batch_norm"))
    in_training = model(graph.x, graph.edge_index)
    assert_close(run(swap_norms(model), graph), in_training)
    assert "norms.0 first" in caplog.text
    caplog.clear()
    model = gnn.GCN(3, 4, 2, norm="graph_norm")
    model.norms[0].mean_scale.data[0] = -0.5
    assert (swap_norms(model).norms[0].tau > 0).all()
    assert "negative mean_scale" in caplog.text


def test_the_papers_basis_starts_at_centring(graphs):
    graph = AddSpectralBasis(kind="orthonormal")(graphs[2])
    model = gnn.GCN(3, 4, 2, norm="graph_norm")
    expected = model(graph.x, graph.edge_index)
    assert_close(run(swap_norms(model, basis=graph.basis), graph), expected)


def test_a_model_that_takes_data_finds_the_basis_and_the_batch_there(graphs, data):
    model = Deep(gnn.GraphNorm(3))
    alone = torch.cat([model(graph) for graph in graphs])
    assert not torch.allclose(model(data), alone)  # PyG's own layer mixes the graphs here.
    assert_close(swap_norms(model, skip=["head"])(data), alone)
    with pytest.raises(InputError, match=r"21 rows, but x has 3.*skip="):
        swap_norms(model)(data)


def test_the_batch_is_found_by_position_and_other_keywords_pass(data):
    class Pooled(gnn.GCN):
        def forward(self, x, edge_index, batch):
            return gnn.global_add_pool(super().forward(x, edge_index), batch)

    class Open(Pooled):
        def forward(self, x, edge_index, **more):
            return super().forward(x, edge_index, **more)

    first, second = swap_norms(Pooled(3, 4, 2)), swap_norms(Open(3, 4, 2))
    second.load_state_dict(first.state_dict())
    assert_close(first(data.x, data.edge_index, data.batch, basis=data.basis), run(second, data))


def test_no_basis_outlives_its_call_even_after_an_error(data):
    model = swap_norms(swap_norms(gnn.GCN(3, 4, 2)))
    run(model, data)
    with pytest.raises(RuntimeError):
        model(data.x[:, :2], data.edge_index, basis=data.basis)
    with pytest.raises(KeyError), supply_basis(model, data.basis, data.batch):
        raise KeyError
    with pytest.raises(InputError, match="AddSpectralBasis"):
        model(data.x, data.edge_index, batch=data.batch)


def test_copies_and_pickles_stand_alone(data, scrambled):
    model = swap_norms(gnn.GCN(3, 4, 2))
    expected, twins = run(model, data), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    scrambled(model)
    for twin in twins:
        assert_close(run(twin, data), expected)


def test_a_supplied_basis_serves_checkpointing(data):
    model = nn.Sequential(nn.Linear(3, 3), GraphNormV2(3), nn.Tanh())
    with supply_basis(model, data.basis, data.batch):
        losses = model(data.x).sum(), checkpoint(model, data.x, use_reentrant=False).sum()
        assert_close(*(torch.autograd.grad(loss, model[1].tau) for loss in losses))


def test_a_swapped_model_compiles_without_a_break(graphs, data, scrambled):
    model = scrambled(swap_norms(gnn.GraphSAGE(3, 4, 2)))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    def step(model, data):
        sizes = {"batch": data.batch, "batch_size": data.num_graphs}
        y = model(data.x, data.edge_index, basis=data.basis, **sizes)
        return y, torch.autograd.grad(y.pow(2).sum(), list(model.parameters()))

    for batch in (data, Batch.from_data_list(graphs[::-1])):
        assert_close(step(compiled, batch), step(model, batch))


def test_mistakes_leave_the_model_whole(data):
    model = nn.Sequential(gnn.BatchNorm(3), gnn.PairNorm())
    mistakes = {
        "width of 1, a PairNorm": lambda: swap_norms(model),
        "skip names 'head'": lambda: swap_norms(model, skip=["head"]),
        "no norm to replace": lambda: swap_norms(gnn.GCN(3, 4, 1)),
        "k=2": lambda: swap_norms(nn.Sequential(GraphNormV2(3, k=2))),
        "no GraphNormV2 layer": lambda: supply_basis(model, data.basis).__enter__(),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
    assert not layers(model)
    assert layers(swap_norms(model, channels=3)) == ["0", "1"]


class Twins(nn.Module):
    def __init__(self, *, supplies):
        super().__init__()
        self.norm, self.supplies = gnn.GraphNorm(3), supplies

    def forward(self, first, second):
        if not self.supplies:
            return self.norm(second.x)
        with supply_basis(self, second.basis, second.batch):
            return self.norm(second.x)


def test_one_graphs_basis_is_not_lent_to_another(zoo):
    first, second = AddSpectralBasis().apply_all([zoo.tree(7), zoo.star(7)])
    with pytest.raises(InputError, match="basis"):
        swap_norms(Twins(supplies=False))(first, second)
    assert_close(swap_norms(Twins(supplies=True))(first, second), gnn.GraphNorm(3)(second.x))


def test_a_second_swap_starts_untrained_layers_on_the_papers_basis(zoo):
    basis = AddSpectralBasis(kind="orthonormal")(zoo.tree(9)).basis
    late = swap_norms(swap_norms(gnn.GCN(3, 4, 2)), basis=basis)
    assert_close(late.norms[0].tau, swap_norms(gnn.GCN(3, 4, 2), basis=basis).norms[0].tau)


def test_a_layer_norm_is_swapped_with_a_warning_and_a_group_norm_is_left_whole(caplog):
    model = swap_norms(nn.Sequential(gnn.LayerNorm(3), gnn.DiffGroupNorm(3, 2)))
    assert layers(model) == ["0"] and "outputs have changed" in caplog.text
