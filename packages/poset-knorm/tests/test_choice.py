"""The histogram, the cube and the split: that each is private, and that the best one is chosen."""

import itertools
import random
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from offprints.poset_knorm import Mechanism, Poset
from offprints.poset_knorm._math.rounding import discrete_laplace
from offprints.poset_knorm._method.noise import BallNoise, CubeNoise, HistogramNoise

FUNNEL = Poset(range(4), [(1, 0), (2, 1), (3, 2)])
SURVEY = Poset(range(8), [(1, 0), (2, 1), (3, 0), (5, 4), (6, 4), (7, 4)])
TREE = {f"family {i}": [f"kind {i}-{j}" for j in range(24)] for i in range(20)}
SMALL_TREE = {"pet": list("abcdefghijkl"), "farm": ["a"]}


def taxonomy(tree, per_record):
    return Poset.from_taxonomy(tree, column="k", per_record=per_record)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("offprints.poset_knorm._method.forecast._WORK", 20_000)


@pytest.mark.parametrize("scale", [Fraction(1), Fraction(5, 3), 1 / Fraction(1.7)])
def test_discrete_laplace_has_scipys_law(scale):
    rng, law = random.Random(0), stats.dlaplace(float(1 / scale))
    seen = np.bincount(np.clip([discrete_laplace(scale, rng) for _ in range(20_000)], -3, 3) + 3)
    assert stats.chisquare(seen, 20_000 * np.diff([0, *law.cdf(range(-3, 3)), 1])).pvalue > 1e-4


def test_the_cubes_noise_has_the_law_of_a_radius_times_a_box():
    rng, box = random.Random(0), np.random.default_rng(0)
    noise = np.array([CubeNoise(2, Fraction(1000)).draw(rng) for _ in range(5000)])
    expected = box.gamma(4, 1000, (50_000, 1)) * box.uniform(-1, 1, (50_000, 3))
    for direction in [*np.eye(3), *box.normal(size=(3, 3))]:
        assert stats.ks_2samp(noise @ direction, expected @ direction).pvalue > 1e-4
    assert stats.kstest(np.abs(noise).max(axis=1), stats.gamma(3, scale=1000).cdf).pvalue > 1e-4


def cells_of(histogram):
    """Each cell's record, with a 1 for the total."""
    matrix = np.zeros((len(histogram), len(histogram.terms)), dtype=int)
    matrix[histogram.entries] = 1
    return [tuple(row) for row in matrix.tolist()]


@pytest.mark.parametrize("seed", range(6))
def test_a_histogram_has_one_cell_for_each_valid_record(seed, oracle):
    poset = oracle.random_poset(7, seed)
    cells = cells_of(Mechanism(poset, epsilon=1)._candidates._histogram)
    assert sorted(cells) == [(*record, 1) for record in oracle.filters(poset)]


def tangled(seed):
    """Two small single-label taxonomies of yes-or-no columns, with implications in and out."""
    rng = random.Random(seed)
    first = Poset.from_taxonomy({4: [0, 1], 5: [1]}, per_record=rng.choice(["one", "one_leaf"]))
    second = Poset.from_taxonomy({6: [2], 3: None}, per_record=rng.choice(["one", "one_leaf"]))
    ranked = [0, 1, 2, 7, 3, 8, 4, 5, 6]
    pairs = rng.sample(list(itertools.combinations(ranked, 2)), rng.randrange(4))
    return Poset.join(first, second, Poset([7, 8]), implies=pairs)


def reachable(mechanism):
    """All that one row can add to the counts and the total."""
    rows = list(itertools.product((0, 1), repeat=len(mechanism.poset)))
    options = {"by": "row", "groups": range(len(rows)), "repair": mechanism.repair}
    each = Mechanism(mechanism.poset, epsilon=1, mechanism="poset", **options)
    counts = each.load([(*row, at) for at, row in enumerate(rows)], strict=False)._counts
    return np.unique(counts, axis=0)


def privacy_loss(noise, old, new):
    """The largest log ratio of densities between two records. All zeros stand for no record."""
    change = new - old
    if isinstance(noise, BallNoise):
        own = Poset(range(len(change) - 1), noise.ball.sampler.order.covers)
        return round(own.norm(change[:-1], total=change[-1])) / noise.scale
    if isinstance(noise, CubeNoise):
        return int(np.abs(change).max()) / noise.scale
    if isinstance(noise, HistogramNoise):
        assert {tuple(r) for r in (old, new) if r.any()} <= set(cells_of(noise.histogram))
        return int(change.any() and old[-1] + new[-1]) / noise.scale
    assert sorted(v for own, _ in noise.parts for v in own) == list(range(len(change) - 1))
    return sum(privacy_loss(part, old[[*own, -1]], new[[*own, -1]]) for own, part in noise.parts)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
@pytest.mark.parametrize("seed", range(6))
def test_no_mechanism_loses_more_than_epsilon_on_any_row(seed, neighbours, grouped):
    options = {"neighbours": neighbours, "max_records": 3, "repair": ("close", "clear")[seed % 2]}
    options |= {"by": "g", "groups": [1, 2]} if grouped else {}
    mechanism = Mechanism(tangled(seed), epsilon=Fraction(7, 10), **options)
    candidates, records = mechanism._candidates, reachable(mechanism)
    assert sorted(map(tuple, records.tolist())) == sorted(cells_of(candidates._histogram))
    noises = [*candidates._undivided(mechanism._unit).values(), candidates._split(mechanism._unit)]
    for noise in [mechanism._noise, *noises]:
        worst = max(privacy_loss(noise, 0 * record, record) for record in records)
        if neighbours == "replace":
            pairs = itertools.combinations(records[:: len(records) // 8 + 1], 2)
            within = max(privacy_loss(noise, *pair) for pair in pairs)
            worst = max(within, 2 * worst if grouped else worst)  # A person may change groups.
        assert Fraction(7, 20) <= 3 * worst <= Fraction(7, 10)


def test_a_funnel_is_released_as_a_summed_histogram():
    mechanism = Mechanism(FUNNEL, epsilon=1)
    plan = mechanism.plan()
    assert (plan.chosen, mechanism.method) == ("histogram", "discrete Laplace")
    assert plan.squared_errors["histogram"] == pytest.approx(10 * stats.dlaplace(1).var())
    assert plan.squared_errors["poset"] == 20
    assert plan.margins[3] == stats.dlaplace(1).ppf(0.975)


@pytest.mark.parametrize(("per_record", "terms"), [("one", 980), ("one_leaf", 960)])
def test_one_category_a_record_needs_no_ball(per_record, terms):
    mechanism = Mechanism(taxonomy(TREE, per_record), epsilon=1)
    assert mechanism.chosen == "histogram" and "sampler" not in vars(mechanism._candidates.ball)
    errors = mechanism.plan().squared_errors
    assert errors["histogram"] == pytest.approx(terms * stats.dlaplace(1).var())
    assert errors["poset"] > 1000 * errors["histogram"]


def test_an_undeclared_taxonomy_gets_no_histogram():
    mechanism = Mechanism(taxonomy(SMALL_TREE, "many"), epsilon=1)
    assert mechanism.chosen == "poset" and "histogram" not in mechanism.plan().squared_errors


def test_a_second_category_is_refused_or_counts_in_none():
    def counts(cells, per_record="one", **options):
        mechanism = Mechanism(taxonomy({"pet": ["cat", "dog"]}, per_record), epsilon=1e9)
        release = mechanism.release({"k": cells}, **options)
        return [*release.counts.values(), release.total]

    assert counts(["cat", "pet", "pet|dog", ""]) == [3, 1, 1, 4]
    assert counts(["cat", "pet"], "one_leaf", person=[7, 7]) == [1, 1, 0, 1]
    for cells, per_record, person in (
        (["cat", "cat|dog"], "one", None),
        (["cat", "pet"], "one_leaf", None),
        (["cat", "cat", "dog"], "one", [1, 2, 2]),
    ):
        assert counts(cells, per_record, person=person, strict=False) == [1, 1, 0, 2]
        with pytest.raises(ValueError, match=r"several categories in 'k'.*`per_record`"):
            counts(cells, per_record, person=person)


@pytest.mark.parametrize("neighbours", ["add_remove", "replace"])
@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_the_least_of_the_plan(seed, neighbours, oracle):
    poset = oracle.random_poset(3 + seed, seed) if seed % 2 else tangled(seed)
    for epsilon in (0.1, 1, 4):
        plan = Mechanism(poset, epsilon=epsilon, neighbours=neighbours).plan()
        assert plan.squared_errors[plan.chosen] == min(plan.squared_errors.values())


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_that_rules_a_ball_out_holds(seed, oracle):
    ball = Mechanism(oracle.random_poset(8, seed, seed / 4), epsilon=1)._candidates.ball
    assert ball.least_error <= ball.estimate[0][:-1].sum()


CHOICES = {
    "histogram": (taxonomy(SMALL_TREE, "one"), {}),
    "split": (
        Poset.join(
            SURVEY, taxonomy({"pet": list("abcdefghijklmnop")}, "one"), implies=[("pet", 0)]
        ),
        {},
    ),
    "linf": (SURVEY, {"neighbours": "replace"}),
    "poset": (SURVEY, {"neighbours": "replace", "by": "g", "groups": [0]}),
}


@pytest.mark.parametrize("name", CHOICES)
def test_releases_have_the_planned_error_and_intervals(name, monkeypatch):
    rng, (poset, options) = random.Random(0), CHOICES[name]
    monkeypatch.setattr("secrets.SystemRandom", lambda: rng)
    mechanism = Mechanism(poset, epsilon=0.25, max_records=2, **options)
    plan, loaded = mechanism.plan(0.9), mechanism.load([], person=[])
    releases = [mechanism._releases(loaded, {})[0] for _ in range(2500)]
    noise = np.array([[*release.counts.values(), release.total] for release in releases])
    assert mechanism.chosen == name
    for found in (noise[:, :-1], mechanism.simulate_noise(2500, seed=0)):
        assert (found**2).mean(axis=0) == pytest.approx(
            mechanism._noise.mean_squares()[0][:-1], rel=0.2
        )
        assert (found**2).sum(axis=1).mean() == pytest.approx(plan.squared_errors[name], rel=0.08)
    assert (np.abs(noise.mean(axis=0)) < 0.1 * noise.std(axis=0)).all()
    held = (np.abs(noise) <= [*plan.margins.values(), plan.total_margin]).mean(axis=0)
    assert held == pytest.approx([0.905] * len(held), abs=0.03)


@pytest.mark.parametrize("name", CHOICES)
def test_the_records_change_neither_the_choice_nor_the_noise(name, seeded):
    poset, options = CHOICES[name]
    row = dict.fromkeys(range(8), 1) | {"k": "a", "g": 0}
    noises = []
    for rows in ([], [row] * 1000, [row | {"k": "a|b"}]):
        mechanism = Mechanism(poset, epsilon=1, **options)
        loaded = mechanism.load(rows, strict=False)
        (release,) = mechanism._releases(loaded, {})
        noises.append(
            (mechanism.chosen, *[*release.counts.values(), release.total] - loaded._counts[0])
        )
    assert len(set(noises)) == 1


def test_the_papers_mechanism_is_always_there():
    for options in ({"mechanism": "poset"}, {"sampler": "counting"}):
        mechanism = Mechanism(FUNNEL, epsilon=1, **options)
        assert (mechanism.chosen, mechanism.method) == ("poset", "series-parallel")
    with pytest.raises(ValueError, match="`mechanism` is 'laplace'"):
        Mechanism(FUNNEL, epsilon=1, mechanism="laplace")


def test_an_element_is_in_one_single_label_taxonomy_at_most():
    trees = [Poset.from_taxonomy({"a": [other]}, per_record="one") for other in "bc"]
    with pytest.raises(ValueError, match="'a' is in two taxonomies"):
        Poset.join(*trees)


@pytest.mark.parametrize("step", [1, -1])
def test_a_taxonomy_that_is_broken_by_clearing_another_is_cleared_too(step):
    trees = [
        Poset.from_taxonomy({"pet": ["cat", "dog"]}, per_record="one"),
        Poset.from_taxonomy({"toy": ["ball"]}, per_record="one_leaf"),
    ]
    poset = Poset.join(*trees[::step], implies=[("ball", "dog")])
    release = Mechanism(poset, epsilon=1e9).release([{"cat", "ball"}], strict=False)
    assert (set(release.counts.values()), release.total) == ({0}, 1)
