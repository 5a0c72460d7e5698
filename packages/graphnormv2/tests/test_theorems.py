"""The paper's results, on linear networks of width 4 over the karate club.

Batch norm is the layer itself with k = 0 and the paper's scale, and the measures are the probe's.
"""

import pytest
import torch
from torch.testing import assert_close

from offprints.graphnormv2 import AddSpectralBasis, GraphNormV2, smoothness

WIDTH, DEPTH = 4, 256


class Club:
    def __init__(self, graph, slow):
        self.graph, self.a = AddSpectralBasis(0)(graph), torch.tensor(slow.operator(graph))
        self.centring = torch.eye(34) - 1 / 34
        self.start = torch.nn.functional.normalize(torch.randn(34, WIDTH), dim=0)
        self._norm = GraphNormV2(WIDTH, 0, eps=0, scale="norm").requires_grad_(False)

    def batch_norm(self, x):
        return self._norm(x, basis=self.graph.basis)

    def run(self, layer):
        features = [self.start]
        for _ in range(DEPTH):
            features.append(layer(features[-1]))
        return features[1:]

    def measure(self, x):
        return smoothness(x, self.graph)

    def centred_spectrum(self):
        values, vectors = torch.linalg.eigh(self.centring @ self.a @ self.centring)
        order = values.abs().argsort(descending=True)
        return values[order], vectors[:, order]


@pytest.fixture
def club(float64, zoo, slow):
    return Club(zoo.karate(), slow)


def orthogonal():
    return torch.nn.init.orthogonal_(torch.empty(WIDTH, WIDTH))


def test_plain_layers_collapse_at_the_rate_of_the_second_eigenvalue(club):
    features = club.run(lambda x: club.a @ x @ orthogonal())
    early, late, last = (club.measure(features[depth - 1]) for depth in (64, 128, 256))
    assert (late.mu / early.mu) ** (1 / 128) == pytest.approx(0.896142, abs=1e-6)
    assert last.mu < 1e-22 and last.rank == 1


def test_an_initial_residual_keeps_the_distance_and_the_rank(club):
    features = club.run(lambda x: 0.8 * club.a @ x @ orthogonal() + 0.2 * club.start @ orthogonal())
    found = [club.measure(x) for x in features[::5]]
    assert min(measure.mu for measure in found) > 0.05
    assert {measure.rank for measure in found} == {WIDTH}


def test_a_residual_cannot_save_features_that_start_collapsed(club):
    club.start = torch.linalg.eigh(club.a).eigenvectors[:, -1:] @ torch.randn(1, WIDTH)
    features = club.run(lambda x: 0.8 * club.a @ x @ orthogonal() + 0.2 * club.start @ orthogonal())
    assert club.measure(features[-1]).share < 1e-20


def test_residual_layers_reach_their_krylov_space_and_no_more(club):
    def three_layers(weights):
        x = 0 * club.start
        for w in weights:
            x = 0.8 * club.a @ x + 0.2 * club.start @ w
        return x

    krylov = torch.hstack([club.a.matrix_power(power) @ club.start for power in (2, 1, 0)])
    x = club.start
    for _ in range(2):
        x = 0.8 * club.a @ x @ orthogonal() + 0.2 * club.start @ orthogonal()
    assert_close(krylov @ torch.linalg.pinv(krylov) @ x, x)
    assert club.measure(torch.hstack([krylov, club.a @ x])).rank == 4 * WIDTH
    wanted = torch.randn(3, WIDTH, WIDTH)
    weights = wanted / (0.2 * 0.8 ** torch.tensor([2, 1, 0]))[:, None, None]
    assert_close(three_layers(weights), krylov @ wanted.reshape(-1, WIDTH))


def test_batch_norm_keeps_mu_above_its_floor(club):
    floor = WIDTH * torch.linalg.eigh(club.a).eigenvectors[:, -1].sum().item() ** 2 / 34
    assert floor == pytest.approx(3.668667, abs=1e-6)
    features = club.run(lambda x: club.batch_norm(club.a @ x @ torch.randn(WIDTH, WIDTH)))
    assert all(floor <= club.measure(x).mu <= WIDTH for x in features[::5])
    worst = torch.linalg.eigh(club.a).eigenvectors[:, -1:].expand(34, WIDTH)
    assert club.measure(club.batch_norm(worst)).mu == pytest.approx(floor)


def test_batch_norm_converges_to_the_leading_centred_eigenspace(club):
    values, vectors = club.centred_spectrum()
    expected = [0.896213, 0.774848, 0.701135, 0.549213, 0.536654]
    assert values[:5].abs().tolist() == pytest.approx(expected, abs=1e-6)
    features = club.run(lambda x: club.batch_norm(club.a @ x @ orthogonal()))
    outside = [(vectors[:, WIDTH:].T @ features[depth - 1]).norm() for depth in (16, 64, 256)]
    assert outside[0] > 10 * outside[1] and outside[2] < 1e-10


def test_some_weights_recover_all_the_leading_centred_eigenvectors(club):
    def layer(x):
        r = torch.linalg.qr(club.centring @ club.a @ x).R
        return club.batch_norm(club.a @ x @ r.inverse())

    club.start = club.run(layer)[-1]  # The fourth and fifth eigenvalues are close: go twice as far.
    cosines = (club.run(layer)[-1] * club.centred_spectrum()[1][:, :WIDTH]).sum(0).abs()
    assert cosines.min() > 0.9999


def test_the_floor_of_mu_does_not_promise_rank(club):
    def pair_norm(x):
        return club.centring @ x / (club.centring @ x).norm() * WIDTH**0.5

    for layer, rank in [
        (lambda x: club.batch_norm(club.a @ x @ orthogonal()), 3),
        (lambda x: club.batch_norm(club.a @ x), 1),
        (lambda x: pair_norm(club.a @ x @ orthogonal()), 1),
    ]:
        last = club.measure(club.run(layer)[-1])
        assert last.rank == rank and last.mu > 3.66


def test_centring_loses_the_dominant_eigenvector_and_keeps_those_orthogonal_to_it(club, slow):
    a = torch.tensor(slow.operator(club.graph, "adjacency"))
    centred = club.centring @ a @ club.centring
    assert (a.trace() - centred.trace()).item() == pytest.approx(4.588235, abs=1e-6)
    values, vectors = torch.linalg.eigh(a)
    kept = vectors.sum(0).abs() < 1e-9
    assert kept.any()
    assert_close(centred @ vectors[:, kept], vectors[:, kept] * values[kept])
    assert (vectors[:, -1] @ torch.linalg.eigh(centred).eigenvectors).abs().max() < 0.95


def test_graphnormv2_can_keep_the_dominant_eigenvector_that_centring_distorts(club):
    v = torch.linalg.eigh(club.a).eigenvectors[:, -1:].expand(34, WIDTH)
    assert club.measure(club.batch_norm(v)).share > 0.9
    norm = GraphNormV2(WIDTH, eps=0, scale="norm")
    norm.tau.data[:, 0] = 0
    assert_close(norm(v, basis=AddSpectralBasis()(club.graph).basis), v)
