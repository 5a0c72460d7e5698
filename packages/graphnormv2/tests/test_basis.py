"""Both bases against dense eigenvectors, and the graphs that trouble eigensolvers."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj

from offprints.graphnormv2 import AddSpectralBasis, spectral_basis
from offprints.graphnormv2._math import anchored, blocks
from offprints.shared.errors import InputError

pytestmark = pytest.mark.usefixtures("float64")
OPERATORS, KINDS = ["gcn", "adjacency", "mean"], ["anchored", "orthonormal"]


def solve(graph, *arguments, **options):
    return spectral_basis(graph.edge_index, graph.num_nodes, *arguments, **options)


def test_the_columns_and_spectrum_of_a_path_of_three(zoo):
    expected = [[0.531945, 0.045405], [0.651497, -0.074147], [0.531945, 0.045405]]
    assert_close(solve(zoo.path(3), 1).basis, torch.tensor(expected), atol=1e-6, rtol=0)
    found = solve(zoo.path(3), 3)  # The eigenvector of 0.5 is orthogonal to the constant.
    assert_close(found.eigenvalues, torch.tensor([[1, -1 / 6, torch.nan]]), equal_nan=True)
    assert found.gap.item() == pytest.approx(7 / 6)
    assert repr(found) == "SpectralBasis(nodes=3, graphs=1, k=3, least gap=1.2)"
    found = solve(zoo.path(3), 1, kind="orthonormal")
    assert (found.eigenvalues.item(), found.gap.item()) == pytest.approx((1, 0.5))


@pytest.mark.parametrize("operator", ["gcn", "adjacency"])
@pytest.mark.parametrize("dense_nodes", [256, 0], ids=["stacked", "lanczos"])
def test_anchored_columns_are_projections_of_the_constant(
    zoo, slow, monkeypatch, operator, dense_nodes
):
    monkeypatch.setattr(blocks, "DENSE_NODES", dense_nodes)
    graphs = zoo.awkward()
    for graph in AddSpectralBasis(operator=operator).apply_all(graphs):
        assert_close(graph.basis, slow.anchored(slow.operator(graph, operator), 4))
        gram = graph.basis.T @ graph.basis
        assert_close(gram, gram.diag().diag())


@pytest.mark.parametrize("operator", ["gcn", "adjacency"])
@pytest.mark.parametrize("k", [4, 12])
def test_lanczos_agrees_on_large_graphs_with_repeated_and_close_eigenvalues(zoo, slow, operator, k):
    hub = zoo.union(zoo.star(80), zoo.path(300))
    for graph in (zoo.random(400, 350), zoo.tree(350), zoo.path(301), zoo.cycle(300), hub):
        expected = slow.anchored(slow.operator(graph, operator), k)
        assert_close(solve(graph, k, operator=operator).basis, expected, atol=1e-7, rtol=0)


def test_lanczos_waits_for_a_negative_eigenvalue_that_is_slow_to_show():
    """The dense end at -1.001 outweighs the lone 1.0, which is found far sooner."""
    values = torch.cat([torch.tensor([1.0]), -1.001 + 0.9 * torch.linspace(0, 1, 2000) ** 0.5])
    loops = torch.arange(2001).repeat(2, 1)
    found = spectral_basis(loops, 2001, 1, operator="adjacency", edge_weight=values)
    assert found.eigenvalues.item() == pytest.approx(-1.001)


def test_lanczos_that_runs_out_of_steps_warns_and_still_centres(zoo, monkeypatch, caplog):
    monkeypatch.setattr(anchored, "MAX_STEPS", 40)
    graph = zoo.path(400)
    basis = solve(graph).basis
    assert "too close to part in 40 steps" in caplog.text
    assert_close(basis.sum(1), torch.full((400,), 0.05))
    twin, order = zoo.renumbered(graph)
    assert_close(solve(twin).basis, basis[order])


def test_a_positive_eigenvalue_comes_before_its_negative(zoo):
    for kind in KINDS:
        for graph in (zoo.star(5), zoo.star(401)):
            top = (graph.num_nodes - 1) ** 0.5
            found = solve(graph, 2, operator="adjacency", kind=kind).eigenvalues
            assert_close(found, torch.tensor([[top, -top]]))


def test_regular_graphs_and_mean_aggregation_leave_only_the_constant(zoo):
    for graph, operator in [
        (zoo.cycle(9), "gcn"),
        (zoo.karate(), "mean"),
        (zoo.tree(300), "mean"),
    ]:
        expected = torch.zeros(graph.num_nodes, 5)
        expected[:, 0] = graph.num_nodes**-0.5
        assert_close(solve(graph, operator=operator).basis, expected)
    assert not solve(zoo.cycle(9), kind="orthonormal").basis[:, -1].any()


def test_mean_aggregation_gives_isolated_nodes_the_eigenvalue_zero(zoo):
    found = solve(zoo.union(zoo.path(3), zoo.path(1)), 2, operator="mean")
    assert_close(found.eigenvalues, torch.tensor([[1.0, 0.0]]))
    assert_close(found.basis, torch.tensor([[0.5, 0, 0]] * 3 + [[0, 0.5, 0]]))


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_papers_columns_are_leading_eigenvectors_that_span_the_constant(zoo, slow, operator):
    graphs = [*zoo.awkward(), zoo.union(zoo.tree(300), zoo.karate(), zoo.path(2))]
    data = Batch.from_data_list(graphs)
    found = solve(data, operator=operator, kind="orthonormal", batch=data.batch)
    for number, graph in enumerate(graphs):
        matrix, basis = (
            torch.tensor(slow.operator(graph, operator)),
            found.basis[data.batch == number],
        )
        count, e = min(4, len(matrix)), torch.ones(len(matrix))
        values, vectors = found.eigenvalues[number, :count], basis[:, :count]
        assert_close(values.abs(), torch.linalg.eigvals(matrix).abs().topk(count).values)
        assert_close(matrix @ vectors, vectors * values)
        assert_close(vectors.norm(dim=0), torch.ones(count))
        assert not basis[:, count:4].any() and (vectors.sum(0) > -1e-12).all()
        assert_close(basis @ torch.linalg.pinv(basis) @ e, e)
        assert_close(vectors.T @ basis[:, 4], torch.zeros(count))
        if operator != "mean":
            gram = basis.T @ basis
            assert_close(gram, gram.diag().round().diag())


def test_an_eigenvalue_of_many_components_is_one_column_or_goes_to_the_largest(zoo):
    graph = zoo.union(zoo.path(2), zoo.tree(300), zoo.path(3), zoo.star(5))
    assert (solve(graph).eigenvalues > 1 - 1e-9).sum() == 1
    found = solve(graph, 3, kind="orthonormal")
    assert (found.basis[:, :3] != 0).sum(0).tolist() == [300, 5, 3]
    assert found.gap.item() < 1e-9


@pytest.mark.parametrize("kind", KINDS)
def test_graph_by_graph_in_a_list_and_in_an_unsorted_batch_agree(zoo, monkeypatch, kind):
    monkeypatch.setattr(blocks, "_STACK_ENTRIES", 400)  # Several stacks of one size.
    add, graphs = AddSpectralBasis(kind=kind), [zoo.random(10, 30) for _ in range(9)]
    expected = torch.cat([add(graph).basis for graph in graphs])
    data = next(iter(DataLoader(add.apply_all(graphs), batch_size=9)))
    assert_close(data.basis, expected)
    assert not any("basis" in graph for graph in graphs)
    twin, order = zoo.renumbered(data)
    twin.batch = data.batch[order]
    assert_close(add(twin).basis.abs(), expected[order].abs())


def test_weights_self_loops_and_repeated_edges_follow_gcnconv(zoo, slow):
    edges = torch.tensor([[0, 1, 0, 1, 1, 2, 2, 3, 3], [1, 0, 1, 0, 2, 1, 3, 2, 3]])
    weights = torch.tensor([1.0, 1.0, 0.5, 0.5, 3.0, 3.0, 0.1, 0.1, 4.0])
    graph = Data(edge_index=edges, edge_weight=weights, num_nodes=5)
    edges, weights = gcn_norm(edges, weights, 5)
    expected = slow.anchored(to_dense_adj(edges, edge_attr=weights)[0].numpy(), 4)
    assert_close(AddSpectralBasis()(graph).basis, expected)
    custom = Data(edge_index=edges, mine=1e-12 * weights[:, None], num_nodes=5)
    assert_close(AddSpectralBasis(operator="adjacency", weight="mine")(custom).basis, expected)
    assert_close(AddSpectralBasis(weight=None)(graph).basis, solve(graph).basis)


@pytest.mark.parametrize("nodes", [20, 300])
def test_weights_rounded_to_float32_do_not_split_a_repeated_eigenvalue(zoo, nodes):
    graph = zoo.union(zoo.tree(nodes), zoo.star(7), zoo.path(6), zoo.karate())
    edges, weights = gcn_norm(graph.edge_index, dtype=torch.float32)
    found = spectral_basis(edges, graph.num_nodes, operator="adjacency", edge_weight=weights)
    assert_close(found.basis, solve(graph).basis, atol=1e-4, rtol=0)


def test_a_directed_graph_is_refused_or_symmetrised(zoo):
    graph = zoo.path(4)
    directed = Data(x=graph.x, edge_index=torch.tensor([[0, 1, 1, 2], [1, 0, 2, 3]]))
    with pytest.raises(InputError, match=r"Graph 1: .*1 -> 2 weighs 1.*symmetrize=True"):
        AddSpectralBasis().apply_all([graph, directed])
    assert_close(AddSpectralBasis(symmetrize=True)(directed).basis, solve(graph).basis)
    directed.edge_weight = torch.tensor([0.5, 1.5, 1, 1])
    assert_close(AddSpectralBasis(symmetrize=True)(directed).basis, solve(graph).basis)


def test_the_dtype_follows_the_features_and_no_random_state_is_used(zoo, device):
    torch.set_default_dtype(torch.float32)
    graph = zoo.tree(300).to(device)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    basis = AddSpectralBasis(kind="orthonormal")(graph).basis
    assert (basis.dtype, basis.device.type) == (torch.float32, device)
    graph.x = graph.x.double()
    assert AddSpectralBasis()(graph).basis.dtype == torch.float64
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_the_transform_names_all_its_settings():
    assert repr(AddSpectralBasis(2, kind="orthonormal")) == (
        "AddSpectralBasis(k=2, operator='gcn', kind='orthonormal', weight='edge_weight', "
        "symmetrize=False)"
    )


def test_bad_graphs_and_settings_name_their_fix(zoo):
    add, graph = AddSpectralBasis(), zoo.path(3)
    edges = graph.edge_index
    mistakes = {
        "`k` is -1": lambda: AddSpectralBasis(-1),
        "gcn, adjacency, mean": lambda: AddSpectralBasis(operator="gin"),
        "anchored, orthonormal": lambda: AddSpectralBasis(kind="paper"),
        "to_homogeneous": lambda: add(HeteroData()),
        "apply_all": lambda: add([graph]),
        "no edge_index": lambda: add(Data(x=graph.x)),
        "no attribute 'w'": lambda: AddSpectralBasis(weight="w")(graph),
        "Graph 0: .*node 2": lambda: add.apply_all([Data(edge_index=edges, num_nodes=2), graph]),
        r"shape \(2, edges\)": lambda: spectral_basis(edges.T, 3),
        "whole numbers": lambda: spectral_basis(edges.double(), 3),
        "each of the 4 edges": lambda: solve(graph, edge_weight=torch.ones(4, 2)),
        "NaN": lambda: solve(graph, edge_weight=torch.full((4,), torch.nan)),
        "divides by degrees": lambda: solve(graph, edge_weight=-torch.ones(4)),
        "joins two graphs": lambda: solve(graph, batch=torch.tensor([0, 0, 1])),
        "each of the 3 nodes": lambda: solve(graph, batch=torch.tensor([0, 0])),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
