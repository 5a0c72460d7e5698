"""Whole searches, against exact minima."""

import statistics

import numpy as np
import pytest
import torch
from scipy import fft

from offprints.gsbak import Paper, attack
from offprints.gsbak._adapters.black_box import run_batched
from offprints.gsbak._method.config import Problem
from offprints.gsbak._method.line_search import bisect, secant
from offprints.gsbak._method.query_counter import QueryCounter
from offprints.gsbak._method.result import SearchState


@pytest.mark.parametrize(
    ("k", "targets", "exact"),
    [
        (1, None, 0.707107),
        (2, None, 1.414214),
        (3, None, 2.160247),
        (1, [3], 2.160247),
        (2, [2, 3], 2.236068),
    ],
)
def test_identity_weights_give_the_known_minima(preset, k, targets, exact):
    image = torch.tensor([0.6, 0.5, 0.4, 0.3], dtype=torch.float64).view(1, 2, 2)
    budget, slack = (100, 1.001) if preset == "fast" else (3000, 1.03)
    options = {"k": k, "targets": targets, "preset": preset, "reduction": 1}
    result = attack(lambda x: 10 * x.flatten(1) - 3, image, budget=budget, **options)
    assert exact <= 10 * result.norm <= slack * exact


def test_paper_comes_within_a_fifth_of_the_minimum_and_fast_is_never_behind(linear, watched):
    ratios = {"paper": [], "fast": []}
    for seed in range(3):
        model = linear(seed, (3, 32, 32), classes=10)
        for preset, rows in ratios.items():
            counter = watched(model)
            result = attack(counter, model.image, budget=10_000, preset=preset, reduction=1)
            assert result.queries == counter.count == 10_000
            rows.append([result.norm_at(n) / model.minimum() for n in (1000, 3000, 10_000)])
    assert min(np.min(rows) for rows in ratios.values()) >= 1
    assert statistics.median(row[-1] for row in ratios["paper"]) <= 1.2
    assert (np.array(ratios["fast"]) <= ratios["paper"]).all()
    assert max(row[-1] for row in ratios["fast"]) <= 1.01


@pytest.mark.parametrize("goal", ["top-3", "targeted", "multi-label", "multi-label targeted"])
def test_top_k_goals_approach_their_quadratic_programmes(linear, preset, goal, device):
    model = linear()
    ranking = model.ranking()
    terms = {
        "top-3": {"k": 3},
        "targeted": {"k": 3, "targets": ranking[3:]},
        "multi-label": {"k": 2, "labels": ranking[:2]},
        "multi-label targeted": {"k": 2, "labels": ranking[:2], "targets": ranking[4:]},
    }[goal]
    scores = "multilabel" if "labels" in terms else "logits"
    function = (lambda images: model(images).sigmoid()) if "labels" in terms else model
    budget, slack = (600, 1.01) if preset == "fast" else (4000, 1.25)
    image = model.image.to(device)
    options = {"budget": budget, "preset": preset, "reduction": 1, "scores": scores}
    result = attack(function, image, **options, **terms)
    assert 1 <= result.norm / model.minimum(**terms) <= slack
    top = model(result.adversarial[None])[0].topk(terms["k"]).indices.tolist()
    assert set(result.after) == set(top)
    if "targets" in terms:
        assert set(top) == set(terms["targets"])
    else:
        assert not set(top) & set(terms.get("labels", ranking[:1]))
    assert result.norm == pytest.approx(float((result.adversarial - image).norm()))
    counts, norms = np.array(result.history).T
    assert (np.diff(counts) > 0).all() and (np.diff(norms) < 0).all()


def test_a_reduced_search_reaches_the_minimum_of_its_own_subspace(linear, preset):
    model = linear(shape=(2, 16, 24))
    spectrum = fft.dctn(model.weights.view(-1, 2, 16, 24).numpy(), axes=(2, 3), norm="ortho")
    exact = model.minimum(weights=torch.from_numpy(spectrum[..., :4, :6]).flatten(1))
    assert exact > 2 * model.minimum()
    assert 1 <= attack(model, model.image, budget=1500, preset=preset).norm / exact <= 1.05


@pytest.mark.parametrize(
    "settings",
    [
        *({"weights": w} for w in ("decision", "total", "minimum", "margin", "logit-margin")),
        *({"weights": rule, "approach": rule} for rule in ("count", "sum")),
        *({"approach": rule} for rule in ("minimum", "margin")),
        {"growing": False},
    ],
    ids=str,
)
def test_each_ablation_is_another_search_that_makes_progress(linear, settings):
    model = linear(shape=(1, 6, 6))
    options = {"k": 2, "targets": model.ranking()[2:4], "budget": 1200, "reduction": 1}
    result = attack(model, model.image, preset=Paper(**settings), **options)
    assert model.minimum(2, options["targets"]) <= result.norm < result.history[0][1]
    assert result.history != attack(model, model.image, preset="paper", **options).history


def test_the_baseline_starts_are_noise_or_a_given_image(linear):
    model = linear()
    noisy = attack(model, model.image, budget=500, preset=Paper(start="noise", rounds=0))
    assert noisy.status == "rounds" and noisy.norm > 3 * model.minimum()
    target = model.ranking()[-1]
    start = (model.image + model.weights[target].view(3, 8, 8)).clamp(0, 1)
    result = attack(model, model.image, targets=[target], budget=50, preset="paper", start=start)
    assert result.history[0] == (2, pytest.approx(float((start - model.image).norm())))
    assert result.norm < result.history[0][1] / 2


def test_paper_draws_its_published_numbers_of_probes_at_its_published_scale(linear):
    model, batches = linear(shape=(3, 16, 16)), []

    def record(images):
        batches.append(images)
        return model(images)

    attack(record, model.image, budget=2000, preset=Paper(rounds=4), batch_size=500)
    sizes = [len(batch) for batch in batches if len(batch) > 1]
    assert set(sizes[:-4]) == {30} and sizes[-4:] == [30, 42, 51, 60]
    lengths = (batches[1] - model.image).flatten(1).norm(dim=1)
    assert float(lengths.mean()) == pytest.approx(4.5e-5 * 48**0.5, rel=0.05)
    assert float((batches[2] - model.image).norm()) == pytest.approx(1.36 * 16 / 224, rel=1e-4)


def test_the_secant_search_finds_what_bisection_finds_in_fewer_queries():
    def locate(search):
        image = torch.zeros(1, 1, 1, dtype=torch.float64)
        counter = QueryCounter(
            image, Problem(1, None, None, "logits", 1, 0, 0.0, False), SearchState(), 100
        )
        yield from counter.begin()
        start = 1.0, (yield from counter.query_one(image + 1))
        place, _ = yield from search(counter, lambda scale: image + scale, start)
        return place, counter.state.queries

    def model(images):
        return torch.cat([0 * images + 0.6, images + images**3], 1).flatten(1)

    searches = [
        locate(lambda *line: bisect(*line, 0.0, 1e-5)),
        locate(lambda *line: secant(*line, slope=2, tolerance=1e-5, tries=20)),
    ]
    (slow, halvings), (quick, tries) = run_batched(model, searches, 2)
    root = np.roots([1, 0, 1, -0.6]).real.max()
    assert root < slow < root + 1e-5 and root < quick < root + 1e-5
    assert tries < halvings / 2
