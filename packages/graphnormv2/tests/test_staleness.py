"""A basis that was computed before the edges changed is refused, and a fresh one never."""

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GCN

from offprints.graphnormv2 import AddSpectralBasis, probe, supply_basis, swap_norms

OPERATORS = ["gcn", "adjacency", "mean"]


class OnData(GCN):
    def forward(self, data):
        return super().forward(data.x, data.edge_index)


def run(model, data, **more):
    return model(data.x, data.edge_index, batch=data.batch, basis=data.basis, **more)


def without_first_edge(edge_index):
    u, v = edge_index[:, 0]
    return edge_index[:, ~(torch.isin(edge_index, torch.stack([u, v])).all(0))]


@pytest.fixture
def model(scrambled):
    return scrambled(swap_norms(GCN(3, 4, 2)))


@pytest.mark.parametrize("kind", ["anchored", "orthonormal"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_fresh_basis_passes(operator, kind, zoo, model):
    graphs = [*zoo.awkward(), zoo.random(400, 900)]
    run(
        model,
        Batch.from_data_list(AddSpectralBasis(operator=operator, kind=kind).apply_all(graphs)),
    )


@pytest.mark.parametrize("kind", ["anchored", "orthonormal"])
@pytest.mark.parametrize("operator", OPERATORS[:2])
def test_a_dropped_added_or_renumbered_edge_is_refused(operator, kind, zoo, model):
    data = AddSpectralBasis(operator=operator, kind=kind)(zoo.karate())
    edges = data.edge_index
    run(model, data)
    for changed in (
        without_first_edge(edges),
        torch.cat([edges, torch.tensor([[16, 26], [26, 16]])], dim=1),
        zoo.renumbered(data)[0].edge_index,
    ):
        data.edge_index = changed
        with pytest.raises(ValueError, match="not that of these edges"):
            run(model, data)


def test_one_edge_of_a_large_graph_is_noticed_even_if_changed_in_place(zoo, model):
    data = AddSpectralBasis()(zoo.random(5000, 20_000))
    run(model, data)
    data.edge_index[1, 0] = 7
    with pytest.raises(ValueError, match="not that of these edges"):
        run(model, data)


def test_a_data_object_and_a_probe_are_checked_too(zoo):
    data = AddSpectralBasis()(zoo.karate())
    data.edge_index = without_first_edge(data.edge_index)
    for call in (
        lambda: swap_norms(OnData(3, 4, 2))(data),
        lambda: probe(swap_norms(GCN(3, 4, 2)), data),
    ):
        with pytest.raises(ValueError, match="not that of these edges"):
            call()


def test_the_weights_are_found_and_must_stay(zoo, model):
    data = zoo.karate()
    data.strength = data.edge_index.sum(0) / 10 + 1
    data = AddSpectralBasis(weight="strength")(data)
    swap_norms(OnData(3, 4, 2))(data)
    run(model, data, edge_weight=data.strength)
    with pytest.raises(ValueError, match="not that of these edges"):
        run(model, data, edge_weight=data.strength**2)


def test_another_graphs_basis_can_be_used_on_purpose(zoo, model):
    data = AddSpectralBasis()(zoo.karate())
    data.edge_index = without_first_edge(data.edge_index)
    with supply_basis(model, data.basis), pytest.raises(ValueError, match="not that of these"):
        model(data.x, data.edge_index)
    model.norms[0].check = False
    with supply_basis(model, data.basis):
        supplied = model(data.x, data.edge_index)
    assert torch.equal(run(model, data), supplied)


def test_a_compiled_model_notices_changed_edges(zoo, model):
    data = AddSpectralBasis()(zoo.karate())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled, data), run(model, data))
    data.edge_index = without_first_edge(data.edge_index)
    with pytest.raises(ValueError, match="not that of these edges"):
        run(compiled, data)
