import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import fft, optimize, special

from offprints.gsbak._math.bases import dct_basis, patch_dct_basis
from offprints.gsbak._math.goal import Goal
from offprints.gsbak._math.gradient import probe_weights
from offprints.gsbak._math.linear_model import least_norm, nearest_point
from offprints.gsbak._math.semicircle import Semicircle
from offprints.gsbak._math.subspace import Subspace, expected_energy


@pytest.mark.parametrize("k", [1, 2, 3])
def test_the_gap_is_positive_exactly_when_every_order_of_ties_meets_the_goal(k):
    for scores in np.random.default_rng(0).integers(0, 5, (400, 6)).astype(float):
        lenient = [(scores > score).sum() < k for score in scores]  # In the top k, if ties help.
        strict = [(scores >= score).sum() <= k for score in scores]
        assert Goal(k, (1, 4), None).is_met(scores) == (not lenient[1] and not lenient[4])
        assert Goal(k, (5,), tuple(range(k))).is_met(scores) == all(strict[:k])


@pytest.mark.parametrize(
    ("shape", "reduction"), [((3, 16, 16), 4), ((1, 9, 22), 2), ((2, 3, 5), 4)]
)
def test_probes_are_the_inverse_dct_of_a_low_frequency_block(shape, reduction):
    basis = dct_basis(torch.zeros(shape, dtype=torch.float64), reduction)
    noise = np.random.default_rng(0).standard_normal(basis.size)
    rows, columns = (max(1, side // reduction) for side in shape[1:])
    spectrum = np.zeros(shape)
    spectrum[:, :rows, :columns] = noise.reshape(shape[0], rows, columns)
    expected = fft.idctn(spectrum, axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(basis.images(noise), expected, atol=1e-12)


def test_tiles_are_an_orthonormal_basis_of_the_same_space():
    image = torch.zeros(3, 22, 15, dtype=torch.float64)
    (tiles, groups), waves = patch_dct_basis(image, 2, 3), dct_basis(image, 2)
    ours, papers = (basis.images(np.eye(basis.size)).flatten(1) for basis in (tiles, waves))
    np.testing.assert_allclose(ours @ ours.T, np.eye(tiles.size), atol=1e-12)
    np.testing.assert_allclose(ours.T @ ours, papers.T @ papers, atol=1e-12)
    np.testing.assert_allclose(tiles.coefficients(ours[5].view(3, 22, 15))[5], 1)
    first_patch = ours[groups[1] == 0].square().sum(0).view(3, 22, 15)
    assert first_patch[:, :8, :7].sum() > 0.85 * first_patch.sum()


def test_a_subspace_is_orthonormal_and_holds_its_rows_even_if_they_are_dependent():
    first, last = np.random.default_rng(0).standard_normal((2, 12))
    rows = np.stack([first, 2 * first, 0 * first, last])
    subspace = Subspace.spanning(np.array([3, 7]), rows)
    directions = subspace.change(np.eye(4))
    np.testing.assert_allclose(directions @ directions.T, np.eye(4), atol=1e-12)
    for row in rows:
        np.testing.assert_allclose(subspace.change(subspace.coordinates(row)), row, atol=1e-12)


def test_with_the_true_normal_the_semicircle_meets_the_nearest_boundary_point():
    source, boundary, normal = torch.from_numpy(np.random.default_rng(1).standard_normal((3, 9)))
    normal *= (normal @ (boundary - source)).sign() / normal.norm()
    arc = Semicircle.towards(source, boundary, 3 * normal)
    torch.testing.assert_close(arc(arc.angle), source + normal * (normal @ (boundary - source)))
    torch.testing.assert_close(arc(0), boundary)
    assert (arc(1.1) - source).norm() == pytest.approx((boundary - source).norm() * math.cos(1.1))


@pytest.mark.parametrize("factor", [0, 1.7, -1.7])
def test_a_gradient_along_the_diameter_gives_no_semicircle(factor):
    boundary = torch.linspace(0.1, 0.9, 50)
    assert Semicircle.towards(torch.zeros(50), boundary, factor * boundary) is None


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_least_norm_agrees_with_slsqp(scale):
    random = np.random.default_rng(0)
    normals, bounds = random.standard_normal((5, 8)), random.standard_normal(5)
    constraint = optimize.LinearConstraint(normals, bounds)
    exact = optimize.minimize(lambda y: y @ y, np.zeros(8), constraints=constraint, tol=1e-13).x
    np.testing.assert_allclose(least_norm(scale * normals, scale * bounds)[0], exact, atol=1e-5)


def test_contradictory_constraints_have_a_finite_answer():
    assert np.isfinite(least_norm(np.array([[1.0], [-1.0]]), np.ones(2))[0]).all()


def test_the_plan_for_identity_weights_is_the_known_change():
    here = np.array([0.3, -0.2, 0.1, 0.7])
    best = nearest_point(Goal(2, (0,), (2, 3)), np.array([3.0, 2, 1, 0]) + here, np.eye(4), here)
    np.testing.assert_allclose(best.point, [-1.5, -0.5, 0.5, 1.5], atol=1e-6)
    np.testing.assert_allclose(best.class_weights, best.point, atol=1e-6)


def test_expected_energy_recovers_a_product_from_a_third_of_its_cells():
    groups = np.indices((3, 20, 20)).reshape(3, -1)
    truth = np.array([2, 0.7, 0.3])[groups[0]] * np.linspace(0.3, 1.7, 20)[groups[1]]
    seen = np.random.default_rng(0).random(len(truth)) < 1 / 3
    np.testing.assert_allclose(expected_energy(groups, truth * seen, seen), truth, rtol=0.3)


@pytest.mark.parametrize(
    ("rule", "met", "missed"),
    [
        ("paper", 0.10, -0.01),
        ("decision", 1, -1),
        ("total", 0.04, 0.04),
        ("minimum", -0.01, -0.01),
        ("margin", 0.01, -0.02),
        ("count", 2, -1),
        ("sum", 0.05, -0.01),
    ],
)
def test_targeted_weights_match_a_worked_example(rule, met, missed):
    centre = np.array([0.2, 0.2, 0.2, 0.2])
    probes = centre + np.array([[0.02, -0.01, 0.03, -0.02], [0.02, -0.01, 0.03, 0.01]])
    weigh = partial(probe_weights, Goal(3, (3,), (0, 1, 2)), np.log(centre), np.log(probes))
    assert weigh(on_boundary=True, rule=rule, probabilities=np.exp) == pytest.approx([met, missed])
    # Before the boundary, the sign follows the lowest target, which fell both times.
    assert weigh(on_boundary=False, rule="paper", probabilities=np.exp) == pytest.approx(
        [-0.01] * 2
    )


def test_untargeted_weights_are_f_on_the_boundary_and_its_change_before():
    centre, probes = np.log([0.5, 0.3, 0.15, 0.05]), np.log([[0.4, 0.3, 0.2, 0.1]])
    weigh = partial(probe_weights, Goal(2, (0,), None), centre, probes)
    weigh = partial(weigh, probabilities=partial(special.softmax, axis=-1))
    assert weigh(on_boundary=True, rule="paper") == pytest.approx([-0.2])
    assert weigh(on_boundary=False, rule="paper") == pytest.approx([0.15])
    assert weigh(on_boundary=True, rule="logit-margin") == pytest.approx([math.log(0.5 / 0.3)])
