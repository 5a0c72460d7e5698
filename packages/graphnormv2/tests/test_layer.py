"""The layer against its definition, PyG's norms and autograd."""

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import GraphNorm, InstanceNorm

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, decay_groups
from offprints.shared.errors import InputError

ADD = AddSpectralBasis()
KINDS = ["anchored", "orthonormal"]


def batch_of(graphs, kind="anchored"):
    return Batch.from_data_list(AddSpectralBasis(kind=kind).apply_all(graphs))


@pytest.mark.parametrize(
    ("kind", "tau", "expected"),
    [
        ("anchored", (1, 1), (-1.069045, -0.267261, 1.336306)),
        ("anchored", (1, 0), (-0.845969, -0.444153, 1.444668)),
        ("orthonormal", (0.6, 0.8), (-0.551737, 1.331763, 0.960205)),
        ("orthonormal", (0.6, -0.8), (0.444276, 0.105198, 1.670794)),
    ],
)
def test_values_on_a_path_of_three(zoo, float64, kind, tau, expected):
    norm = GraphNormV2(1, k=1, eps=0)
    norm.tau.data = torch.tensor([tau], dtype=torch.float64)
    basis = AddSpectralBasis(1, kind=kind)(zoo.path(3)).basis
    y = norm(torch.tensor([[1.0], [2.0], [4.0]]), basis=basis)
    assert y[:, 0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_those_of_a_dense_projector_for_each_graph(
    zoo, slow, scrambled, float64, device, kind
):
    data, norm = batch_of(zoo.awkward(), kind).to(device), scrambled(GraphNormV2(3)).to(device)
    x, upstream = data.x.requires_grad_(), torch.randn_like(data.x)
    parts = [data.batch == graph for graph in range(data.num_graphs)]

    def with_gradients(y):
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], upstream)

    expected = with_gradients(torch.cat([slow.layer(norm, x[p], data.basis[p]) for p in parts]))
    assert_close(with_gradients(norm(x, data.batch, basis=data.basis)), expected)
    alone = torch.cat([norm(x[part], basis=data.basis[part]) for part in parts])
    assert_close(with_gradients(alone), expected)
    plain = norm(x, data.batch, basis=data.basis.clone().requires_grad_())
    assert_close(with_gradients(plain), expected)


@pytest.mark.parametrize("operator", ["gcn", "adjacency", "mean"])
@pytest.mark.parametrize("k", [0, 1, 4, 40])
def test_a_new_layer_is_graphnorm(zoo, float64, operator, k):
    data = AddSpectralBasis(k, operator=operator)(Batch.from_data_list(zoo.awkward()))
    y = GraphNormV2(3, k)(data.x, data.batch, basis=data.basis)
    assert_close(y, GraphNorm(3)(data.x, data.batch))


@pytest.mark.parametrize("operator", ["gcn", "adjacency", "mean"])
def test_renumbering_only_permutes_the_output(zoo, scrambled, float64, operator):
    add, norm = AddSpectralBasis(operator=operator), scrambled(GraphNormV2(3))
    for graph in [*zoo.awkward(), zoo.random(400, 500)]:
        twin, order = zoo.renumbered(graph)
        expected = norm(graph.x, basis=add(graph).basis)[order]
        assert_close(norm(twin.x, basis=add(twin).basis), expected, atol=1e-6, rtol=0)


def test_with_the_papers_basis_the_output_can_depend_on_the_numbering(zoo, scrambled, float64):
    add, norm, graph = AddSpectralBasis(kind="orthonormal"), scrambled(GraphNormV2(3)), zoo.star(8)
    twin, order = zoo.renumbered(graph)
    change = norm(twin.x, basis=add(twin).basis) - norm(graph.x, basis=add(graph).basis)[order]
    assert change.abs().max() > 0.01


def test_the_sign_of_tau_does_not_matter_and_zero_only_rescales(zoo, scrambled, float64):
    data, norm = ADD(zoo.karate()), scrambled(GraphNormV2(3))
    y = norm(data.x, basis=data.basis)
    norm.tau.data.neg_()
    assert_close(norm(data.x, basis=data.basis), y)
    norm.tau.data.zero_()
    y = norm(data.x, basis=data.basis)
    assert_close(y, norm.weight * data.x / (data.x.pow(2).mean(0) + 1e-5).sqrt() + norm.bias)
    assert not torch.autograd.grad(y.pow(3).sum(), norm.tau)[0].any()


def test_the_papers_scale_gives_unit_columns(zoo, float64):
    data = batch_of([zoo.karate(), zoo.path(5)])
    y = GraphNormV2(3, eps=0, scale="norm")(data.x, data.batch, basis=data.basis)
    assert_close(torch.stack([y[:34].norm(dim=0), y[34:].norm(dim=0)]), torch.ones(2, 3))


@pytest.mark.parametrize("scale", ["rms", "norm"])
@pytest.mark.parametrize("graphs", [1, 2])
def test_first_and_second_derivatives_match_differences(zoo, scrambled, float64, graphs, scale):
    data, norm = batch_of([zoo.tree(6), zoo.path(3)][:graphs]), GraphNormV2(3, scale=scale)
    names = [name for name, _ in scrambled(norm).named_parameters()]

    def call(x, *parameters):
        values = dict(zip(names, parameters, strict=True))
        return torch.func.functional_call(norm, values, (x, data.batch), {"basis": data.basis})

    inputs = data.x.requires_grad_(), *norm.parameters()
    assert torch.autograd.gradcheck(call, inputs)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    expected = torch.autograd.functional.jacobian(call, inputs)[0]
    assert_close(torch.func.jacfwd(call)(*inputs), expected)


def test_an_activation_may_work_in_place_and_backward_may_run_twice(zoo):
    data = batch_of(zoo.awkward())
    x, norm = data.x.requires_grad_(), GraphNormV2(3)
    loss = norm(x, data.batch, basis=data.basis).relu_().pow(2).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_close(torch.autograd.grad(loss, x), first, atol=0, rtol=0)


def test_batch_vectors_may_be_unsorted_and_have_empty_graphs(zoo, scrambled, float64):
    data, norm = batch_of(zoo.awkward()), scrambled(GraphNormV2(3))
    order, expected = torch.randperm(data.num_nodes), norm(data.x, data.batch, basis=data.basis)
    y = norm(data.x[order], 2 * data.batch[order] + 1, 40, basis=data.basis[order])
    assert_close(y, expected[order])
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(y.sum(), [*norm.parameters()])
    )


@pytest.mark.parametrize("kind", KINDS)
def test_graphs_without_nodes(zoo, scrambled, kind):
    empty, norm = AddSpectralBasis(kind=kind)(zoo.of(0, [])), scrambled(GraphNormV2(3))
    assert norm(empty.x, basis=empty.basis).shape == (0, 3)
    assert norm(empty.x, torch.zeros(0).long(), basis=empty.basis).shape == (0, 3)
    data = batch_of([zoo.of(0, []), zoo.path(4), zoo.of(0, [])], kind)
    assert_close(norm(data.x, data.batch, 3, basis=data.basis), norm(data.x, basis=data.basis))


@pytest.mark.parametrize("nodes", [1, 5])
def test_one_node_or_a_constant_channel_gives_the_bias_and_finite_gradients(zoo, float64, nodes):
    norm, x = GraphNormV2(3), torch.full((nodes, 3), 7.0, requires_grad=True)
    norm.bias.data.normal_()
    y = norm(x, basis=ADD(zoo.path(nodes)).basis)
    assert_close(y, norm.bias.expand(nodes, 3))
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(y.sum(), [x, norm.tau])
    )


@pytest.mark.parametrize("operator", ["gcn", "adjacency", "mean"])
def test_the_papers_basis_can_be_started_at_centring(zoo, float64, operator):
    data, norm = (
        AddSpectralBasis(operator=operator, kind="orthonormal")(zoo.karate()),
        GraphNormV2(3),
    )
    with pytest.raises(ValueError, match="reset_parameters"):
        norm(data.x, basis=data.basis)
    norm.reset_parameters(data.basis)
    assert_close(norm(data.x, basis=data.basis), InstanceNorm(3)(data.x))


def test_resetting_with_the_anchored_basis_gives_ones(zoo, scrambled):
    data, norm = batch_of(zoo.awkward()), scrambled(GraphNormV2(3))
    norm.reset_parameters(data.basis, data.batch)
    assert_close(norm.state_dict(), GraphNormV2(3).state_dict())


def test_departure_is_the_distance_from_centring(zoo, float64):
    data, norm = batch_of(zoo.awkward()), GraphNormV2(4)
    norm.tau.data *= torch.tensor([[1], [-1], [0], [0.75]])
    assert_close(norm.departure(data.basis, 2 * data.batch), torch.tensor([0, 0, 1, 0.25]))


def test_weight_decay_spares_tau(zoo):
    norm = GraphNormV2(3)
    optimiser = torch.optim.AdamW(decay_groups(norm, 1.0), lr=0.5)
    for parameter in norm.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()
    assert (norm.tau == 1).all() and (norm.weight == 0.5).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batched", [False, True])
def test_half_precision_sums_in_float32(zoo, device, dtype, batched):
    data = batch_of([zoo.random(3000, 6000), zoo.star(200)][: 1 + batched]).to(device)
    x, norm = (300 + 50 * data.x).to(dtype).requires_grad_(), GraphNormV2(3).to(device)
    upstream = torch.randn_like(x)
    expected = GraphNorm(3).to(device)(x.float(), data.batch).to(dtype)
    with torch.autocast(device, dtype):
        y = norm(x, data.batch, basis=data.basis)
        gradient = torch.autograd.grad(y, x, upstream)
    assert_close(y, expected, atol=1e-3, rtol=1e-2)
    assert_close(gradient, torch.autograd.grad(expected, x, upstream), atol=1e-4, rtol=1e-2)
    rounded = norm.to(dtype)(x, data.batch, basis=data.basis.to(dtype))
    assert_close(rounded, expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_basis_that_no_longer_fits_is_refused(zoo, scrambled, kind):
    data, norm = batch_of([zoo.path(5), zoo.karate()], kind), scrambled(GraphNormV2(3))
    with pytest.raises(InputError, match=r"graph 0, of 39 nodes.*pass `batch`"):
        norm(data.x, basis=data.basis)
    with pytest.raises(InputError, match=r"graph 1, of 33 nodes.*AddSpectralBasis"):
        norm(data.x[:-1], data.batch[:-1], basis=data.basis[:-1])
    with pytest.raises(InputError, match="39 rows, but x has 20"):
        norm(data.x[:20], data.batch[:20], basis=data.basis)
    cut = data[1].subgraph(torch.arange(20))
    for stale in (cut.basis, 0 * cut.basis, torch.nan * cut.basis):
        with pytest.raises(InputError, match="does not fit"):
            norm(cut.x, basis=stale)
    assert GraphNormV2(3, check=False)(cut.x, basis=cut.basis).isfinite().all()
    assert norm(cut.x, basis=AddSpectralBasis(kind=kind)(cut).basis).isfinite().all()


def test_mistakes_in_the_call_name_their_fix(zoo):
    data, norm = ADD(zoo.path(6)), GraphNormV2(3)
    mistakes = {
        r"AddSpectralBasis\(k=4\).*basis=data.basis": lambda: norm(data.x),
        r"AddSpectralBasis\(k=2\)": lambda: GraphNormV2(3, k=2)(data.x, basis=data.basis),
        r"\(nodes, 3\)": lambda: norm(data.x[:, :2], basis=data.basis),
        "each of the 6 nodes": lambda: norm(data.x, torch.zeros(2).long(), basis=data.basis),
        "`in_channels` is -1": lambda: GraphNormV2(-1),
        "`scale` is 'std'": lambda: GraphNormV2(3, scale="std"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()


def test_the_state_dict_holds_three_parameters_and_a_version():
    state = GraphNormV2(6, k=2).state_dict()
    assert {name: value.shape for name, value in state.items()} == {
        "tau": (6, 3),
        "weight": (6,),
        "bias": (6,),
    }
    assert state._metadata[""]["version"] == 1


def test_a_layer_that_is_used_twice_has_the_right_gradients_with_a_graph(zoo, scrambled, float64):
    data, norm = AddSpectralBasis()(zoo.tree(9)), scrambled(GraphNormV2(3))

    def gradients(**options):
        twice = norm(norm(data.x, basis=data.basis).tanh(), basis=data.basis)
        return torch.autograd.grad(twice.pow(3).sum(), list(norm.parameters()), **options)

    torch.testing.assert_close(gradients(create_graph=True), gradients())
