"""The formulas, against closed forms, brute force and other libraries."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from offprints.docmia import anls, trace
from offprints.docmia._math.anls import is_too_long_to_match
from offprints.docmia._math.clusters import aggregate, two_clusters
from offprints.docmia._math.min_k import min_k, token_scores
from offprints.docmia._math.roc import auroc, operating_point, shuffled_aurocs
from offprints.shared.errors import InputError


def two_classes(weight):
    x, label = weight.new_tensor([[1.0, 2.0]]), torch.tensor([0], device=weight.device)
    return lambda: F.cross_entropy(x @ weight.T, label)


def test_the_trace_of_two_classes(device):
    weight = torch.zeros(2, 2, dtype=torch.float64, device=device)
    found = trace([weight], two_classes(weight), lr=0.1, tolerance=0.01)
    assert (found.steps, len(found.losses)) == (8, 9)
    assert found.distance == pytest.approx(1.323287, abs=1e-6)
    assert found.losses[0] == pytest.approx(math.log(2))
    assert found.losses[-1] == pytest.approx(0.018700, abs=1e-6)
    assert found.gradient_norms[0] == pytest.approx(math.sqrt(2.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_first_step_moves_each_weight_by_the_rate(dtype):
    weight, unused = torch.zeros(2, 2, dtype=dtype), torch.ones(3, dtype=dtype)
    with torch.no_grad():
        found = trace(
            [weight, unused, weight], two_classes(weight), lr=0.1, tolerance=0.01, max_steps=1
        )
    assert (found.steps, found.distance) == (1, pytest.approx(0.2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_refused(dtype):
    weight = torch.zeros(2, 2, dtype=dtype)
    with pytest.raises(ValueError, match="Use float32"):
        trace([weight], two_classes(weight), lr=0.1, tolerance=0.01)


def test_a_first_loss_under_the_tolerance_takes_no_step():
    weight = torch.tensor([[2.0, 1.0], [0.0, -1.0]])
    found = trace([weight], two_classes(weight), lr=0.1, tolerance=0.01)
    assert (found.steps, found.distance) == (0, 0)
    assert found.losses == pytest.approx([0.002476], abs=1e-6)


@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_restores_the_parameters(fails):
    weight, other = torch.ones(2, 2), torch.nn.Parameter(torch.ones(()))
    weight.grad = grad = torch.full((2, 2), 7.0)
    factors = itertools.chain([1, 1], itertools.repeat(math.nan if fails else 1))

    def run():
        loss = two_classes(weight)
        return trace([weight], lambda: loss() * other * next(factors), lr=0.1, tolerance=0.01)

    if fails:
        with pytest.raises(InputError, match="After 2 steps the loss is nan"):
            run()
    else:
        assert run().steps == 8
    assert (weight == 1).all() and not weight.requires_grad
    assert weight.grad is grad and (grad == 7).all() and other.grad is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0}, "`lr` is 0"),
        ({"tolerance": math.nan}, "`tolerance` is nan"),
        ({"max_steps": 0}, "`max_steps` is 0"),
        ({"parameters": []}, "a list of"),
        ({"parameters": torch.ones(2)}, "a list of"),
        ({"parameters": [torch.ones(2)]}, "does not depend"),
        ({"loss": lambda: 1.0}, "scalar tensor"),
    ],
)
def test_bad_arguments_of_a_trace(change, words):
    weight = torch.zeros(2, 2)
    arguments = {"parameters": [weight], "loss": two_classes(weight), "lr": 0.1, "tolerance": 0.01}
    with pytest.raises(InputError, match=words):
        trace(**arguments | change)


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("1234", ["1235"], 0.75),
        ("ab", ["ac"], 0.5),
        ("abc", ["axy"], 0),
        (" Total ", ["other", "TOTAL"], 1),
        ("abcde", ["abc"], 0.6),
        ("", [""], 0),
    ],
)
def test_anls(prediction, references, expected):
    assert anls(prediction, references) == pytest.approx(expected)


@pytest.mark.parametrize("references", ["1234", []])
def test_anls_needs_a_list(references):
    with pytest.raises(InputError, match="list of one or more"):
        anls("1234", references)


@given(
    st.text("ab ", max_size=8), st.text("ab ", max_size=4), st.text("ab", min_size=1, max_size=3)
)
def test_decoding_stops_only_where_anls_must_be_zero(beginning, rest, reference):
    assert not is_too_long_to_match(reference * 2, [reference])
    assert is_too_long_to_match(reference * 2 + "a", [reference])
    if is_too_long_to_match(beginning, [reference]):
        assert anls(beginning + rest, [reference]) == 0


def test_min_k_plus_plus_standardises():
    logits = torch.tensor([[0.7, 0.2, 0.1]] * 2, dtype=torch.float64).log() + 3
    log_p, standardised = token_scores(logits, torch.tensor([0, 2]))
    assert log_p.exp().tolist() == pytest.approx([0.7, 0.1])
    assert standardised.tolist() == pytest.approx([0.633092, -2.134419], abs=1e-6)


def test_min_k_plus_plus_is_finite_for_a_certain_or_a_uniform_model():
    logits = torch.tensor([[900.0, 0, -math.inf], [1, 1, 1]])
    assert token_scores(logits, torch.tensor([0, 0]))[1].tolist() == pytest.approx([0, 0], abs=1e-6)


def test_min_k_keeps_the_lowest_and_one_at_least():
    assert min_k([-1, -5, -3, 0], 0.6) == -4
    assert min_k([-1, -5, -3, 0], 1) == -2.25
    assert min_k([-2], 0.6) == -2
    assert min_k(range(100), 0.29) == 14  # 0.29 * 100 is just under 29.


def test_aggregates():
    assert aggregate([[[1], [2], [9]], [[5]]])[..., 0].tolist() == [[4, 1, 9, 2], [5, 5, 5, 5]]


@pytest.mark.parametrize("clustering", ["k-means", "mixture"])
def test_the_signed_score_is_monotone_where_the_papers_is_not(clustering):
    distance = np.array([0.0, 1, 2, 18, 19, 20])
    features = np.column_stack([distance, np.full(6, 3.0)])
    paper, signed = two_clusters(features, -distance, clustering=clustering, seed=0)
    assert paper.members.tolist() == [True] * 3 + [False] * 3
    assert paper.scores == pytest.approx(-abs(distance - 1) / 20)
    assert signed.scores == pytest.approx((10 - distance) / 9)
    flipped, _ = two_clusters(features, distance, clustering=clustering, seed=0)
    assert (flipped.members == ~paper.members).all()


def test_k_means_finds_the_best_of_all_splits():
    points = np.random.default_rng(0).normal(size=(8, 3)) * [1, 100, 0.01]
    scaled = (points - points.min(0)) / (points.max(0) - points.min(0))

    def inertia(mask):
        return sum(((part - part.mean(0)) ** 2).sum() for part in (scaled[mask], scaled[~mask]))

    masks = [np.array(flags) for flags in itertools.product([False, True], repeat=8)][1:-1]
    found, _ = two_clusters(points, points[:, 0], clustering="k-means", seed=0)
    assert inertia(found.members) == pytest.approx(min(map(inertia, masks)))


def test_clusters_do_not_depend_on_the_order():
    points = np.random.default_rng(0).normal(size=(60, 24))  # No structure, so many optima.
    forwards, backwards = (
        two_clusters(ordered, ordered[:, 0], clustering="k-means", seed=0)[0]
        for ordered in (points, points[::-1])
    )
    assert forwards.scores == pytest.approx(backwards.scores[::-1])


def test_equal_documents_have_no_members():
    found, _ = two_clusters(np.ones((4, 3)), np.ones(4), clustering="k-means", seed=0)
    assert not found.members.any() and not found.scores.any()


SCORES = st.lists(st.integers(0, 12), min_size=1, max_size=45).map(lambda x: np.array(x, float))


@given(SCORES, SCORES, st.sampled_from([0.01, 0.05, 0.25]))
def test_roc_metrics_are_scikit_learns_also_with_ties(members, others, limit):
    labels, scores = [1] * len(members) + [0] * len(others), np.concatenate([members, others])
    area = auroc(members, others)
    assert area.value == pytest.approx(roc_auc_score(labels, scores))
    assert 0 <= area.low <= area.value <= area.high <= 1 and area.low < area.high
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    point = operating_point(members, others, limit)
    assert point.tpr.value == pytest.approx(true[false < limit][-1])
    assert point.fpr.value == pytest.approx(false[false < limit][-1])


@pytest.mark.parametrize(("shift", "spread", "count"), [(0, 1, 30), (2.5, 1, 30), (0.8, 0.1, 120)])
def test_auroc_intervals_cover_without_being_too_wide(shift, spread, count):
    draw, truth = np.random.default_rng(0), stats.norm.cdf(shift / math.hypot(1, spread))
    found = [auroc(draw.normal(shift, spread, count), draw.normal(0, 1, 30)) for _ in range(600)]
    assert 0.93 <= np.mean([area.low <= truth <= area.high for area in found]) <= 0.995


def test_no_false_positive_in_fifty_proves_only_six_percent():
    point = operating_point(np.ones(50), np.zeros(50), 0.01)
    assert point.fpr.high == pytest.approx(1 - 0.05 ** (1 / 50))
    assert point.tpr.low == pytest.approx(0.025 ** (1 / 50))


def test_shuffles_follow_mann_and_whitney_and_pay_for_more_scores():
    scores, labels = np.random.default_rng(0).normal(size=(10, 40)), np.arange(40) < 15
    one, ten = (
        shuffled_aurocs(subset, labels, seed=0, rounds=2000) for subset in (scores[:1], scores)
    )
    assert one.mean() == pytest.approx(0.5, abs=0.01)
    assert one.std() == pytest.approx(math.sqrt(41 / 12 / 15 / 25), rel=0.05)
    assert np.quantile(ten, 0.95) > np.quantile(one, 0.95) + 0.05
